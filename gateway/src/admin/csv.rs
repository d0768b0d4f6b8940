//! CSV as the admin API writes it.

use std::borrow::Cow;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};

/// Some rows of a file.
pub(super) struct CsvWriter(csv::Writer<Vec<u8>>);

impl CsvWriter {
    pub fn new() -> CsvWriter {
        CsvWriter(
            csv::WriterBuilder::new().terminator(csv::Terminator::CRLF).from_writer(Vec::new()),
        )
    }

    pub fn field(&mut self, text: impl AsRef<[u8]>) {
        self.0.write_field(text).expect("memory takes any text");
    }

    /// A field whose text someone has chosen.
    pub fn label(&mut self, text: Option<&str>) {
        self.field(&*escape_formula(text.unwrap_or_default()));
    }

    pub fn figure(&mut self, figure: Option<impl ToString>) {
        self.field(figure.map(|figure| figure.to_string()).unwrap_or_default());
    }

    pub fn end_row(&mut self) {
        self.0.write_record(None::<&str>).expect("every row has the same fields");
    }

    pub fn heading(&mut self, names: impl IntoIterator<Item: AsRef<[u8]>>) {
        self.0.write_record(names).expect("memory takes any text");
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.0.into_inner().expect("memory takes any text")
    }
}

pub(super) fn download(file_name: &str, body: Body) -> Response {
    let disposition = format!(r#"attachment; filename="{file_name}""#);
    ([(CONTENT_TYPE, "text/csv; charset=utf-8".into()), (CONTENT_DISPOSITION, disposition)], body)
        .into_response()
}

/// A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first. A label
/// that starts with an apostrophe gets one too, so that taking one away always gives the label back.
fn escape_formula(label: &str) -> Cow<'_, str> {
    let is_formula = label.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
    if is_formula || label.starts_with(|first: char| first == '\'' || first.is_control()) {
        format!("'{label}").into()
    } else {
        label.into()
    }
}

#[cfg(test)]
mod tests {
    /// Stored names may have blanks in front.
    #[test]
    fn a_formula_after_blanks_is_escaped() {
        assert_eq!(["\t=1", " @x", " x"].map(super::escape_formula), ["'\t=1", "' @x", " x"]);
    }
}
