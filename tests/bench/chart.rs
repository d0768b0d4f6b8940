//! The manual's two charts, as SVG.

const WIDTH: f64 = 720.0;
const GREY: &str = "#9aa4b1";
const BLUE: &str = "#1f6feb";

/// A group of bars for each row, on a logarithmic scale from one half. The last of each group stands out.
pub fn bars(title: &str, names: &[String], rows: &[(&str, Vec<f64>)]) -> String {
    const LEFT: f64 = 270.0;
    let most =
        rows.iter().flat_map(|(_, values)| values).fold(2.0_f64, |most, value| most.max(*value));
    let (mut shapes, mut y) = (String::new(), 44.0);
    for (case, values) in rows {
        shapes += &label(12.0, y + 11.0, "start", case);
        for (position, (name, value)) in names.iter().zip(values).enumerate() {
            let length = (value * 2.0).ln().max(0.0) / (most * 2.0).ln() * (WIDTH - LEFT - 60.0);
            let colour = if position + 1 == names.len() { BLUE } else { GREY };
            let figure = if *value < 10.0 { format!("{value:.2}") } else { format!("{value:.0}") };
            shapes += &label(LEFT - 8.0, y + 11.0, "end", name);
            shapes += &format!(
                "<rect x=\"{LEFT}\" y=\"{y}\" width=\"{length:.1}\" height=\"13\" fill=\"{colour}\"/>\n"
            );
            shapes += &label(LEFT + length + 6.0, y + 11.0, "start", &figure);
            y += 16.0;
        }
        y += 12.0;
    }
    document(&format!("{title}, on a logarithmic scale"), y, &shapes)
}

/// Values over minutes, from zero.
pub fn line(title: &str, points: &[(f64, f64)]) -> String {
    const BOTTOM: f64 = 200.0;
    let (minutes, most) =
        points.iter().fold((1.0_f64, 1.0_f64), |m, p| (m.0.max(p.0), m.1.max(p.1)));
    let top = (most / 40.0).ceil() * 40.0;
    let x = |minute: f64| 48.0 + minute / minutes * (WIDTH - 84.0);
    let y = |value: f64| BOTTOM - value / top * (BOTTOM - 44.0);
    let mut shapes = String::new();
    for step in [0.0, 0.25, 0.5, 0.75, 1.0] {
        let (level, end) = (y(top * step), x(minutes));
        shapes += &format!("<path d=\"M48 {level:.1}H{end:.1}\" stroke=\"#e3e7ec\"/>\n");
        shapes += &label(40.0, level + 4.0, "end", &format!("{:.0}", top * step));
        shapes += &label(
            x(minutes * step),
            BOTTOM + 18.0,
            "middle",
            &format!("{:.0} min", minutes * step),
        );
    }
    let path = points
        .iter()
        .map(|&(across, up)| format!("{:.1},{:.1} ", x(across), y(up)))
        .collect::<String>();
    shapes += &format!(
        "<polyline points=\"{path}\" fill=\"none\" stroke=\"{BLUE}\" stroke-width=\"2\"/>\n"
    );
    document(title, BOTTOM + 30.0, &shapes)
}

fn label(x: f64, y: f64, anchor: &str, text: &str) -> String {
    format!("<text x=\"{x:.1}\" y=\"{y:.1}\" text-anchor=\"{anchor}\">{text}</text>\n")
}

fn document(title: &str, height: f64, shapes: &str) -> String {
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{WIDTH}\" height=\"{height}\" font-family=\"sans-serif\" font-size=\"12\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n\
         <text x=\"12\" y=\"24\" font-size=\"14\" font-weight=\"bold\">{title}</text>\n{shapes}</svg>\n"
    )
}
