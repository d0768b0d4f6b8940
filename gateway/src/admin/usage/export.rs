//! Streams a report as CSV or FOCUS. It reads a few periods at a time, and holds no connection while the client reads.

use std::sync::Arc;

use axum::body::Body;
use futures_util::{Stream, StreamExt, stream};
use tacho_store::ledger::Ledger;
use tacho_store::ledger::usage::{Position, Report, ReportError, Row, UsageQuery};

use super::table::Layout;
use super::{Format, focus};
use crate::admin::csv::CsvWriter;

/// The admin thread answers health checks too, so it writes no more rows at once.
const ROWS_IN_A_CHUNK: usize = 1_000;

pub(super) struct Export {
    ledger: Arc<Ledger>,
    query: UsageQuery,
    layout: Arc<Layout>,
    format: Format,
    unwritten: std::vec::IntoIter<Row>,
    next: Option<Position>,
}

impl Export {
    /// `first` is the query's first page. A later page that fails breaks the connection, so a cut file cannot pass
    /// for a whole one.
    pub fn body(
        ledger: Arc<Ledger>,
        query: UsageQuery,
        layout: Arc<Layout>,
        format: Format,
        first: Report,
    ) -> Body {
        let mut heading = CsvWriter::new();
        match format {
            Format::Focus => focus::write_heading(&mut heading),
            _ => layout.write_heading(&mut heading),
        }
        let export = Export {
            ledger,
            query,
            layout,
            format,
            unwritten: first.rows.into_iter(),
            next: first.next,
        };
        Body::from_stream(stream::iter([Ok(heading.into_bytes())]).chain(export.chunks()))
    }

    fn chunks(self) -> impl Stream<Item = Result<Vec<u8>, ReportError>> {
        stream::try_unfold(self, |mut export| async move {
            let chunk = export
                .next_chunk()
                .await
                .inspect_err(|error| tracing::warn!("an export is cut short: {error}"))?;
            Ok(chunk.map(|chunk| (chunk, export)))
        })
    }

    async fn next_chunk(&mut self) -> Result<Option<Vec<u8>>, ReportError> {
        tokio::task::yield_now().await;
        if self.unwritten.len() == 0 {
            let Some(after) = self.next.take() else { return Ok(None) };
            let page =
                self.ledger.report(UsageQuery { after: Some(after), ..self.query.clone() }).await?;
            self.unwritten = page.rows.into_iter();
            self.next = page.next;
        }
        let rows: Vec<Row> = self.unwritten.by_ref().take(ROWS_IN_A_CHUNK).collect();
        let mut csv = CsvWriter::new();
        match self.format {
            Format::Focus => focus::write_rows(&self.layout, &mut csv, &rows),
            _ => self.layout.write_rows(&mut csv, &rows),
        }
        Ok(Some(csv.into_bytes()))
    }
}
