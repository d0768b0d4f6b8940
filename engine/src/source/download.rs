//! Downloads one file, going on from where an earlier try stopped.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::Path;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use ring::digest::{Context, SHA256};
use ureq::RequestBuilder;
use ureq::config::RedirectAuthHeaders;
use ureq::typestate::WithoutBody;

use super::web;
use crate::error::{Result, in_file, refuse};

const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_TRIES_WITHOUT_PROGRESS: u32 = 3;
const MIN_BYTES_FOR_PROGRESS: u64 = 1 << 20;

pub(super) struct Blob<'a> {
    pub name: &'a str,
    pub url: String,
    pub token: Option<&'a str>,
    /// A large file's ETag is its SHA-256.
    pub etag: &'a str,
    pub size: u64,
}

pub(super) fn authorised(
    request: RequestBuilder<WithoutBody>,
    token: Option<&str>,
) -> RequestBuilder<WithoutBody> {
    // Sizes and ranges must be those of the file itself.
    let request = request.header("accept-encoding", "identity");
    match token {
        Some(token) => request.header("authorization", format!("Bearer {token}")),
        None => request,
    }
}

pub(super) fn save(blob: &Blob<'_>, path: &Path) -> Result<()> {
    if path.exists() {
        return Ok(());
    }
    let draft = path.with_added_extension("incomplete");
    fs::create_dir_all(path.parent().unwrap_or(path)).map_err(in_file(path))?;
    let mut file = File::options()
        .read(true)
        .append(true)
        .create(true)
        .open(&draft)
        .map_err(in_file(&draft))?;
    // Another process may be at it, and then this one finds it done.
    file.lock().map_err(in_file(&draft))?;
    if path.exists() {
        let _ = fs::remove_file(&draft);
        return Ok(());
    }
    fill(blob, &mut file, &progress(blob)).map_err(in_file(Path::new(blob.name)))?;
    if !is_intact(blob, &mut file).map_err(in_file(&draft))? {
        fs::remove_file(&draft).map_err(in_file(&draft))?;
        refuse!("{} came with the wrong checksum, and was deleted; try again", blob.name);
    }
    file.sync_all().and_then(|()| fs::rename(&draft, path)).map_err(in_file(path))
}

pub(super) fn stream(blob: &Blob<'_>) -> io::Result<impl Read + use<>> {
    Ok(get(&blob.url, blob.token, 0)?.into_body().into_reader())
}

/// The body, within the client's own limit of 10 MB.
pub(super) fn read_small(url: &str, token: Option<&str>) -> io::Result<Vec<u8>> {
    get(url, token, 0)?.into_body().read_to_vec().map_err(ureq::Error::into_io)
}

pub(super) fn refusal(status: u16) -> io::Error {
    let advice = match status {
        401 | 403 => {
            ". Check the id; a private or gated model also needs an HF_TOKEN that may read it"
        }
        _ => "",
    };
    io::Error::other(format!("the hub answered {status}{advice}"))
}

/// Asks for the bytes from `start` on. A server may give all of them, with 200.
fn get(url: &str, token: Option<&str>, start: u64) -> io::Result<http::Response<ureq::Body>> {
    let request = authorised(web::redirecting_agent(url, IDLE_TIMEOUT).get(url), token);
    let request =
        if start > 0 { request.header("range", format!("bytes={start}-")) } else { request };
    let settings =
        request.config().timeout_global(None).timeout_per_read(Some(IDLE_TIMEOUT)).max_redirects(5);
    let answer = settings.redirect_auth_headers(RedirectAuthHeaders::SameHost).build().call();
    let answer = answer.map_err(ureq::Error::into_io)?;
    match answer.status().as_u16() {
        200 | 206 => Ok(answer),
        status => Err(refusal(status)),
    }
}

fn fill(blob: &Blob<'_>, file: &mut File, bar: &ProgressBar) -> io::Result<()> {
    let mut furthest = file.metadata()?.len();
    let mut tries = 0;
    while furthest < blob.size {
        let outcome = fetch_rest(blob, file, bar);
        let length = file.metadata()?.len();
        tries = if length > furthest { 0 } else { tries + 1 };
        furthest = furthest.max(length);
        if tries == MAX_TRIES_WITHOUT_PROGRESS {
            bar.abandon();
            let cause = outcome.err().map_or("it ends too soon".into(), |error| error.to_string());
            return Err(io::Error::other(format!(
                "{cause}; the next try goes on from byte {length}"
            )));
        }
        std::thread::sleep(Duration::from_millis(300) * tries);
    }
    bar.finish();
    Ok(())
}

fn fetch_rest(blob: &Blob<'_>, file: &mut File, bar: &ProgressBar) -> io::Result<()> {
    let mut start = file.metadata()?.len();
    let answer = get(&blob.url, blob.token, start)?;
    if answer.status() == 200 {
        file.set_len(0)?;
        start = 0;
    }
    bar.set_position(start);
    bar.reset_eta();
    let mut writer = io::BufWriter::with_capacity(1 << 20, file);
    let copied = io::copy(
        &mut bar.wrap_read(answer.into_body().into_reader().take(blob.size - start)),
        &mut writer,
    );
    writer.flush().and(copied.map(drop))
}

fn is_intact(blob: &Blob<'_>, file: &mut File) -> io::Result<bool> {
    if file.metadata()?.len() != blob.size || blob.etag.len() != 64 {
        return Ok(file.metadata()?.len() == blob.size);
    }
    let mut digest = Context::new(&SHA256);
    let mut piece = vec![0; 1 << 20];
    file.rewind()?;
    while let length @ 1.. = file.read(&mut piece)? {
        digest.update(&piece[..length]);
    }
    Ok(digest.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect::<String>()
        == blob.etag)
}

/// A bar on a terminal, and a line in the log anywhere else.
fn progress(blob: &Blob<'_>) -> ProgressBar {
    if blob.size < MIN_BYTES_FOR_PROGRESS {
        return ProgressBar::hidden();
    }
    let style = ProgressStyle::with_template(
        "{msg} [{bar:30}] {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left",
    );
    let style = style.unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> ");
    let bar = ProgressBar::new(blob.size)
        .with_style(style)
        .with_message(format!("Downloading {}", blob.name));
    if bar.is_hidden() {
        tracing::info!("downloading {} ({})", blob.name, bytesize::ByteSize(blob.size));
    }
    bar
}
