//! Runs a test in a process with its own environment, and scripts the token services that it meets.

use std::collections::VecDeque;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::time::SystemTime;
use std::{env, fs};

use async_trait::async_trait;
use bytes::Bytes;
use http::{HeaderMap, Method, Request, Response};
use parking_lot::Mutex;
use tacho_cloud::{Cloud, Credential, Provider, Signing, Transport, body_sha256};

const CHILD_HOME: &str = "TACHO_TEST_HOME";

/// Runs the current test again in a child process, which alone runs `test`.
///
/// The child has only `variables`, in which `~` stands for its empty home folder, and has only `sh` on its `PATH`.
pub fn isolated(variables: &[(&str, &str)], test: impl Future<Output = ()>) {
    if env::var_os(CHILD_HOME).is_some() {
        return tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap()
            .block_on(test);
    }
    let home = tempfile::tempdir().unwrap();
    let home_path = home.path().to_str().unwrap();
    fs::create_dir(home.path().join("bin")).unwrap();
    symlink("/bin/sh", home.path().join("bin/sh")).unwrap();
    let defaults = [
        (CHILD_HOME, "~"),
        ("HOME", "~"),
        ("PATH", "~/bin"),
        ("AWS_EC2_METADATA_SERVICE_ENDPOINT", "http://127.0.0.1:1"),
        ("GCE_METADATA_HOST", "127.0.0.1:1"),
    ];
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap()])
        .env_clear()
        .envs(
            defaults
                .iter()
                .chain(variables)
                .map(|(name, value)| (name, value.replace('~', home_path))),
        )
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains("1 passed"), "{report}");
}

/// Writes a file under the child's home folder, and returns its path.
pub fn write(name: &str, content: impl ToString) -> String {
    let path = PathBuf::from(env::var_os(CHILD_HOME).unwrap()).join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, content.to_string()).unwrap();
    path.to_str().unwrap().into()
}

/// Puts a shell script on the child's `PATH`, and returns its path.
pub fn program(name: &str, script: &str) -> String {
    let path = write(&format!("bin/{name}"), format!("#!/bin/sh\n{script}\n"));
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
    path
}

/// Gives its replies in order, and refuses the connection when it has none.
#[derive(Default)]
pub struct Script {
    /// `None` never answers.
    replies: Mutex<VecDeque<Option<Response<Bytes>>>>,
    requests: Mutex<VecDeque<Request<Bytes>>>,
}

pub fn scripted(cloud: Cloud) -> (Provider, Arc<Script>) {
    let script = Arc::new(Script::default());
    (Provider::new(cloud, script.clone()), script)
}

impl Script {
    pub fn reply(&self, status: u16, body: impl ToString) {
        // The SDK needs this header of IMDS, and the other services ignore it.
        let response = Response::builder()
            .status(status)
            .header("x-aws-ec2-metadata-token-ttl-seconds", "21600");
        self.replies.lock().push_back(Some(response.body(body.to_string().into()).unwrap()));
    }

    pub fn hang(&self) {
        self.replies.lock().push_back(None);
    }

    /// The oldest request that has not been taken yet.
    pub fn request(&self) -> Request<Bytes> {
        self.requests.lock().pop_front().expect("a request was sent")
    }

    pub fn is_idle(&self) -> bool {
        self.requests.lock().is_empty()
    }
}

#[async_trait]
impl Transport for Script {
    async fn send(&self, request: Request<Bytes>) -> Result<Response<Bytes>, String> {
        self.requests.lock().push_back(request);
        let reply = self.replies.lock().pop_front();
        match reply.ok_or("connection refused")? {
            Some(response) => Ok(response),
            None => std::future::pending().await,
        }
    }
}

/// A field of a request's form.
pub fn field(request: &Request<Bytes>, name: &str) -> String {
    form_urlencoded::parse(request.body()).find(|(key, _)| key == name).expect(name).1.into_owned()
}

/// The headers that the credential puts on a request.
pub fn headers(credential: &Credential) -> HeaderMap {
    let mut headers = HeaderMap::new();
    let signing = Signing { region: "us-east-1", body_sha256: body_sha256([""]) };
    let uri = "https://upstream.test/".parse().unwrap();
    credential
        .authorize(&Method::GET, &uri, &mut headers, Some(signing), SystemTime::now())
        .unwrap();
    headers
}

pub fn assert_lasts_an_hour(credential: &Credential) {
    let left = credential.expires_at().unwrap().duration_since(SystemTime::now()).unwrap();
    assert!((3500..=3600).contains(&left.as_secs()), "{left:?}");
}

/// Fetches in a task of its own, which also proves that the future is `Send`.
pub async fn failure(provider: &Provider) -> String {
    let provider = provider.clone();
    tokio::spawn(async move { provider.fetch().await }).await.unwrap().unwrap_err().to_string()
}
