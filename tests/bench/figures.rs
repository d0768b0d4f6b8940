//! Summing up measurements, and printing them as the manual's tables.

pub fn median(figures: Vec<f64>) -> f64 {
    percentile(figures, 50)
}

pub fn percentile(mut figures: Vec<f64>, percent: usize) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[(figures.len() * percent / 100).min(figures.len() - 1)]
}

/// The first column holds words, and the others figures.
pub fn print_heading<T: AsRef<str>>(columns: impl IntoIterator<Item = T>) {
    let columns = columns.into_iter().map(|column| column.as_ref().to_owned()).collect::<Vec<_>>();
    println!("\n| {} |\n|---|{}", columns.join(" | "), "--:|".repeat(columns.len() - 1));
}
