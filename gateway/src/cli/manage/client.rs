//! Calls the admin API.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use bytes::Bytes;
use http::Uri;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use tacho_store::AdminTokens;
use tokio::runtime::Runtime;

use super::table::plain;
use crate::admin::{ACTOR_HEADER, SILENT_REPLICAS_HEADER};
use crate::cli::location::Location;
use crate::cli::source::environment;
use crate::net::{self, ResponseBody};
use crate::response::NO_SUCH_ROUTE;

const TIMEOUT: Duration = Duration::from_secs(300);
const MAX_REPLY_BYTES: usize = 1 << 30;

pub(super) struct Client {
    http: net::Client,
    /// The commands are not async, so each call blocks on this.
    runtime: Runtime,
    url: String,
    token: String,
}

/// A path below `/admin/v1`, with its query.
#[derive(Clone)]
pub(super) struct Target(String);

/// The gateway gave no answer, as opposed to a refusal.
#[derive(Debug, thiserror::Error)]
#[error(
    "no gateway answers at {url} ({cause}); start one, or name it with --admin-url or --data-dir"
)]
pub(super) struct Unreachable {
    url: String,
    cause: String,
}

/// The gateway's own error.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(super) struct Refusal {
    pub message: String,
    /// The field that is to blame.
    pub param: Option<String>,
}

impl Target {
    pub fn new(segments: &[&str]) -> Target {
        Target(segments.iter().map(|segment| format!("/{}", encoded(segment))).collect())
    }

    pub fn with(self, name: &str, value: Option<impl ToString>) -> Target {
        let Some(value) = value else { return self };
        let separator = if self.0.contains('?') { '&' } else { '?' };
        Target(format!("{}{separator}{name}={}", self.0, encoded(&value.to_string())))
    }
}

impl Client {
    pub fn find(named_url: Option<&str>, location: &Location) -> anyhow::Result<Client> {
        let url = match named_url.map(|url| url.trim_end_matches('/')) {
            Some(url) if url.contains("://") => url.to_owned(),
            Some(address) => format!("http://{address}"),
            None => location.admin_url()?,
        };
        let parsed: Uri = url.parse().context("the admin URL is not valid")?;
        let token = match AdminTokens::in_environment(&environment) {
            Some(token) => token,
            // This machine's token is not to be sent to some other one.
            None if named_url.is_some() && !net::is_loopback(&parsed) => {
                bail!("set {} to the admin token of {url}", AdminTokens::VARIABLE)
            }
            None => AdminTokens::in_folder(&location.data_dir()?).with_context(|| {
                let variable = AdminTokens::VARIABLE;
                format!("no admin token was found (set {variable}, or name the gateway's --data-dir or --config)")
            })?,
        };
        let http = net::Client::for_url(&parsed).map_err(|why| anyhow!("the admin URL: {why}"))?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(Client { http, runtime, url, token })
    }

    pub fn get(&self, target: &Target) -> anyhow::Result<Value> {
        self.call("GET", target, Value::Null)
    }

    /// Follows `next` until there are `most` entries. The result has the shape of one page.
    pub fn list(&self, target: &Target, page_size: usize, most: usize) -> anyhow::Result<Value> {
        let mut data = Vec::new();
        let mut after = None;
        loop {
            let limit = page_size.min(most - data.len());
            let mut page =
                self.get(&target.clone().with("limit", Some(limit)).with("after", after))?;
            data.append(page["data"].as_array_mut().context("the reply is not a list")?);
            after = page["next"].as_str().map(str::to_owned);
            if after.is_none() || data.len() >= most {
                page["data"] = json!(data);
                return Ok(page);
            }
        }
    }

    pub fn call(
        &self,
        method: &str,
        target: &Target,
        body: impl Into<Value>,
    ) -> anyhow::Result<Value> {
        match self.read_whole(self.send(method, target, body.into())?)? {
            bytes if bytes.is_empty() => Ok(Value::Null),
            bytes => serde_json::from_slice(&bytes).map_err(|_| self.not_the_admin_api("no JSON")),
        }
    }

    /// Copies a reply to standard output as it comes. It fails if the reply is cut short.
    pub fn print(&self, target: &Target) -> anyhow::Result<()> {
        let mut body = self.send("GET", target, Value::Null)?;
        loop {
            let chunk = self.within_time(std::future::poll_fn(|context| body.poll_bytes(context)));
            let Some(chunk) = chunk.context("the report is not whole")? else { return Ok(()) };
            match std::io::stdout().write_all(&chunk) {
                Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => return Ok(()),
                written => written.context("the report cannot be written")?,
            }
        }
    }

    fn read_whole(&self, mut body: ResponseBody) -> Result<Vec<u8>, Unreachable> {
        self.within_time(body.read_to_end(MAX_REPLY_BYTES))
            .map_err(|error| self.unreachable(&error))
    }

    fn within_time<T>(&self, work: impl Future<Output = std::io::Result<T>>) -> std::io::Result<T> {
        self.runtime.block_on(net::within(TIMEOUT, "no answer", work))
    }

    fn unreachable(&self, error: &std::io::Error) -> Unreachable {
        Unreachable { url: self.url.clone(), cause: error.to_string() }
    }

    /// The body of a successful reply.
    fn send(&self, method: &str, target: &Target, body: Value) -> anyhow::Result<ResponseBody> {
        let user =
            environment("USER").filter(|user| user.bytes().all(|byte| byte.is_ascii_graphic()));
        let request = http::Request::builder()
            .method(method)
            .uri(format!("{}/admin/v1{}", self.url, target.0))
            .header("authorization", format!("Bearer {}", self.token))
            .header("content-type", "application/json")
            .header(ACTOR_HEADER, user.unwrap_or_default())
            .body(if body.is_null() { Bytes::new() } else { body.to_string().into() })
            .context("the admin URL or token has characters that it cannot have")?;
        let reply =
            self.within_time(self.http.send(request)).map_err(|error| self.unreachable(&error))?;
        if let Some(count) =
            reply.headers().get(SILENT_REPLICAS_HEADER).and_then(|value| value.to_str().ok())
        {
            eprintln!(
                "warning: receipts may be missing, from replicas that are silent ({}); see `tacho cluster`",
                plain(count)
            );
        }
        let status = reply.status();
        if status.is_success() {
            return Ok(reply.into_body());
        }
        let error = serde_json::from_slice::<Value>(&self.read_whole(reply.into_body())?)
            .unwrap_or_default()["error"]
            .take();
        Err(match error["message"].as_str() {
            Some(message)
                if error["code"] == "invalid_admin_token" && !message.starts_with("The token") =>
            {
                anyhow!("{} refused the admin token; set {}", self.url, AdminTokens::VARIABLE)
            }
            Some(message) if !message.starts_with(NO_SUCH_ROUTE) => {
                Refusal { message: plain(message), param: error["param"].as_str().map(Into::into) }
                    .into()
            }
            _ => self.not_the_admin_api(status),
        })
    }

    fn not_the_admin_api(&self, answer: impl std::fmt::Display) -> anyhow::Error {
        anyhow!("{} answered with {answer}; is that the admin listener?", self.url)
    }
}

fn encoded(text: &str) -> impl std::fmt::Display {
    // A route's own hyphens are matched as they are written.
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-');
    utf8_percent_encode(text, ESCAPED)
}
