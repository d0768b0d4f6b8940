//! Aligned tables.

use serde_json::Value;
use unicode_width::UnicodeWidthStr;

const GAP: &str = "  ";

pub(super) struct Column<'a> {
    title: String,
    is_figure: bool,
    cell: Box<dyn Fn(&Value) -> String + 'a>,
}

/// Its columns only ever widen, so rows that are printed as they come stay in line.
pub(super) struct Table<'a> {
    columns: Vec<(Column<'a>, usize)>,
    has_heading: bool,
}

impl<'a> Column<'a> {
    /// `pointer` leads to the cell's value within a row.
    pub fn text(title: &str, pointer: impl Into<String>) -> Column<'a> {
        let pointer = pointer.into();
        Column::of(title, move |row| cell(row.pointer(&pointer).unwrap_or(&Value::Null)))
    }

    pub fn figure(title: &str, pointer: &str) -> Column<'a> {
        Column::text(title, pointer).aligned_right()
    }

    /// With the decimal points in line.
    pub fn money(title: &str, pointer: &'a str) -> Column<'a> {
        let amount = move |row: &Value| {
            let amount = cell(row.pointer(pointer).unwrap_or(&Value::Null));
            let padded = amount.split_once('.').map(|(whole, part)| format!("{whole}.{part:0<9}"));
            padded.unwrap_or(amount)
        };
        Column::of(title, amount).aligned_right()
    }

    pub fn of(title: &str, cell: impl Fn(&Value) -> String + 'a) -> Column<'a> {
        Column { title: plain(title), is_figure: false, cell: Box::new(cell) }
    }

    pub fn aligned_right(self) -> Column<'a> {
        Column { is_figure: true, ..self }
    }
}

impl<'a> Table<'a> {
    pub fn new(columns: impl IntoIterator<Item = Column<'a>>) -> Table<'a> {
        Table {
            columns: columns.into_iter().map(|column| (column, 0)).collect(),
            has_heading: false,
        }
    }

    /// The heading comes with the first rows only.
    pub fn lines(&mut self, rows: &[Value]) -> String {
        let cells_of = |cell: &dyn Fn(&Column<'_>) -> String| -> Vec<String> {
            self.columns.iter().map(|(column, _)| cell(column)).collect()
        };
        let heading = (!self.has_heading).then(|| cells_of(&|column| column.title.clone()));
        let rows = rows.iter().map(|row| cells_of(&|column| plain(&(column.cell)(row))));
        let lines: Vec<Vec<String>> = heading.into_iter().chain(rows).collect();
        self.has_heading = true;
        for line in &lines {
            for (cell, (_, width)) in line.iter().zip(&mut self.columns) {
                *width = cell.width().max(*width);
            }
        }
        lines.iter().map(|line| self.aligned(line)).collect::<Vec<_>>().join("\n")
    }

    fn aligned(&self, cells: &[String]) -> String {
        let pad = |(cell, (column, width)): (&String, &(Column<'_>, usize))| {
            let room = " ".repeat(width - cell.width());
            if column.is_figure { room + cell } else { format!("{cell}{room}") }
        };
        cells.iter().zip(&self.columns).map(pad).collect::<Vec<_>>().join(GAP).trim_end().into()
    }
}

/// A list of the API's as a table.
pub(super) fn table<'a>(columns: impl IntoIterator<Item = Column<'a>>, list: &Value) -> String {
    Table::new(columns).lines(items(&list["data"]))
}

/// One thing, with a line for each column.
pub(super) fn details<'a>(columns: impl IntoIterator<Item = Column<'a>>, row: &Value) -> String {
    let columns = Vec::from_iter(columns);
    let width = columns.iter().map(|column| column.title.len()).max().unwrap_or(0);
    let line =
        |column: &Column<'_>| format!("{:width$}{GAP}{}", column.title, plain(&(column.cell)(row)));
    columns.iter().map(line).collect::<Vec<_>>().join("\n")
}

pub(super) fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub(super) fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::Bool(is_so) => if *is_so { "yes" } else { "no" }.into(),
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(cell).collect::<Vec<_>>().join(", "),
        Value::Number(number) if number.is_f64() => {
            format!("{:.1}", number.as_f64().unwrap_or(0.0))
        }
        other => other.to_string(),
    }
}

pub(super) fn percent(share: &Value) -> String {
    share.as_f64().map_or("-".into(), |share| format!("{:.1}%", share * 100.0))
}

/// Others choose these texts, and a terminal obeys control characters and changes of direction.
pub(in crate::cli) fn plain(text: &str) -> String {
    let mut plain = String::new();
    for letter in text.chars() {
        if letter.is_control()
            || matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
        {
            plain.extend(letter.escape_default());
        } else {
            plain.push(letter);
        }
    }
    plain
}
