//! Reads a catalogue's text from its file or its URL.

use std::io::Read;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use bytes::Bytes;
use http::header::LOCATION;
use http::{Request, Uri};
use tacho_core::wire::text;

use crate::config::CatalogSource;
use crate::net::Client;

/// LiteLLM's own file has about 6 MB.
const MAX_BYTES: usize = 64 << 20;
const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_REDIRECTS: usize = 5;

pub async fn read(source: &CatalogSource) -> anyhow::Result<String> {
    let bytes = match source.clone() {
        CatalogSource::Url(url) => download(url).await?,
        CatalogSource::File(path) => {
            let read = move || {
                let mut bytes = Vec::new();
                std::fs::File::open(path)?
                    .take(MAX_BYTES as u64 + 1)
                    .read_to_end(&mut bytes)
                    .map(|_| bytes)
            };
            tokio::task::spawn_blocking(read).await??.into()
        }
    };
    ensure!(bytes.len() <= MAX_BYTES, "it is larger than {} MiB", MAX_BYTES >> 20);
    Ok(text::decode(&bytes).into_owned())
}

async fn download(mut url: Uri) -> anyhow::Result<Bytes> {
    for _ in 0..=MAX_REDIRECTS {
        let client = Client::for_url(&url).map_err(|why| anyhow!(why))?;
        let reply =
            client.fetch(Request::get(&url).body(Bytes::new())?, TIMEOUT, MAX_BYTES).await?;
        let location = reply.headers().get(LOCATION).filter(|_| reply.status().is_redirection());
        let Some(location) = location else {
            ensure!(reply.status().is_success(), "the server answered {}", reply.status());
            return Ok(reply.into_body());
        };
        let mut next = Uri::try_from(location.as_bytes())
            .context("it redirects to no valid URL")?
            .into_parts();
        next.scheme = next.scheme.or(url.scheme().cloned());
        next.authority = next.authority.or(url.authority().cloned());
        let next = Uri::from_parts(next).context("it redirects to no valid URL")?;
        ensure!(
            url.scheme_str() == Some("http") || next.scheme_str() == Some("https"),
            "it redirects from https to http"
        );
        url = next;
    }
    bail!("it redirects more than {MAX_REDIRECTS} times")
}
