//! The `tacho` binary, running on ports of its own with a store of its own.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};

use super::{CHAT, Client, Reply, back_end, eventually};

pub const ADMIN_TOKEN: &str = "admin-token-marker";

pub struct Tacho {
    /// Calls the proxy listener with the first key.
    pub client: Client,
    /// Calls the admin listener with its token.
    pub admin: Client,
    pub key: String,
    pub banner: String,
    child: Child,
    log: NamedTempFile,
    folder: Arc<TempDir>,
    adjust: Arc<dyn Fn(&mut Command) + Send + Sync>,
}

pub fn command() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tacho"));
    command.env("TACHO_ADMIN_TOKEN", ADMIN_TOKEN).env("ENGINE_KEY", "engine-key-marker");
    command.env_remove("TACHO_ADMIN_URL").env_remove("TACHO_DATA_DIR");
    for (name, _) in
        std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"OTEL_"))
    {
        command.env_remove(name);
    }
    for name in ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "TACHO_LOG"] {
        command.env_remove(name).env_remove(name.to_lowercase());
    }
    // Tests demand equal output, which only the CPU promises. The emulator does not heed this.
    command.env("CUDA_VISIBLE_DEVICES", "");
    command
}

fn serve_command(folder: &TempDir) -> Command {
    let mut command = command();
    command.args(["serve", "--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0"]);
    command.arg("--data-dir").arg(folder.path().join("data"));
    command
}

impl Tacho {
    pub fn with_config(config: &str) -> Tacho {
        Tacho::with_config_and(config, |_| {})
    }

    pub fn with_config_and(
        config: &str,
        adjust: impl Fn(&mut Command) + Send + Sync + 'static,
    ) -> Tacho {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("tacho.toml");
        back_end::write_config(&path, config);
        let adjust = move |command: &mut Command| adjust(command.arg("--config").arg(&path));
        Tacho::start(Arc::new(folder), Arc::new(adjust), String::new())
    }

    pub fn with_flags(flags: &[&str]) -> Tacho {
        let flags: Vec<String> = flags.iter().map(|&flag| flag.into()).collect();
        Tacho::with_command(move |command| _ = command.args(&flags))
    }

    pub fn with_command(adjust: impl Fn(&mut Command) + Send + Sync + 'static) -> Tacho {
        Tacho::start(Arc::new(tempfile::tempdir().unwrap()), Arc::new(adjust), String::new())
    }

    /// Kills it, and starts it again.
    pub fn restart(&mut self) {
        self.kill();
        *self = self.another();
    }

    /// What another process on the same store says as it refuses to start.
    pub fn failure_of_another(&self) -> String {
        let mut command = serve_command(&self.folder);
        (self.adjust)(&mut command);
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        assert_eq!(eventually(|| child.try_wait().unwrap()).code(), Some(1));
        String::from_utf8(child.wait_with_output().unwrap().stderr).unwrap()
    }

    /// Another process with the same configuration and store. This one must have ended.
    pub fn another(&self) -> Tacho {
        Tacho::start(self.folder.clone(), self.adjust.clone(), self.key.clone())
    }

    /// Another process, which takes over from this one.
    pub fn upgraded(&self) -> Tacho {
        let adjust = self.adjust.clone();
        let upgrade = move |command: &mut Command| adjust(command.arg("--upgrade"));
        let mut new_process =
            Tacho::start(self.folder.clone(), Arc::new(upgrade), self.key.clone());
        new_process.adjust = self.adjust.clone();
        new_process
    }

    pub fn config_file(&self) -> PathBuf {
        self.folder.path().join("tacho.toml")
    }

    pub fn write_config(&self, config: &str) {
        back_end::write_config(&self.config_file(), config);
    }

    /// Writes the file, and asks for it to be read.
    pub fn reload(&self, config: &str) -> Reply {
        self.write_config(config);
        self.admin.post("/admin/v1/reload", "")
    }

    pub fn upstream(&self, name: &str) -> Value {
        self.admin.get(&format!("/admin/v1/upstreams/{name}")).json()
    }

    #[track_caller]
    pub fn wait_until_upstream(&self, name: &str, field: &str, value: impl Into<Value>) {
        let value = value.into();
        eventually(|| (self.upstream(name)[field] == value).then_some(()));
    }

    /// A client with a new key of that tenant, which is made if need be.
    pub fn client_of(&self, tenant: Value, key: Value) -> Client {
        self.admin.post("/admin/v1/tenants", &tenant);
        let made =
            self.admin.post("/admin/v1/keys", super::with(key, json!({"tenant": tenant["name"]})));
        self.client.bearer(made.json()["key"].as_str().unwrap())
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    #[cfg(target_os = "linux")]
    pub fn resident_mebibytes(&self) -> u64 {
        self.mebibytes("VmRSS:")
    }

    #[cfg(target_os = "linux")]
    pub fn peak_mebibytes(&self) -> u64 {
        self.mebibytes("VmHWM:")
    }

    #[cfg(target_os = "linux")]
    fn mebibytes(&self, field: &str) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() >> 10
    }

    fn start(
        folder: Arc<TempDir>,
        adjust: Arc<dyn Fn(&mut Command) + Send + Sync>,
        known_key: String,
    ) -> Tacho {
        let log = NamedTempFile::new().unwrap();
        let mut command = serve_command(&folder);
        command.stdout(Stdio::piped()).stderr(File::create(log.path()).unwrap());
        adjust(&mut command);
        let mut child = command.spawn().unwrap();

        let mut banner = String::new();
        for line in BufReader::new(child.stdout.take().unwrap()).lines().map_while(Result::ok) {
            banner += &format!("{line}\n");
            if line.starts_with("    -d ") || line.starts_with("There is no engine") {
                break;
            }
        }
        let field = |name: &str| {
            banner.split_once(name).and_then(|(_, rest)| rest.split_whitespace().next())
        };
        let address = |name: &str| {
            let url = field(name).unwrap_or_else(|| {
                panic!("it did not start: {:?}", std::fs::read_to_string(log.path()))
            });
            url.split_once("://").unwrap().1.trim_end_matches("/v1").parse().unwrap()
        };
        let key = field("API key").map_or(known_key, str::to_owned);
        let (client, admin) = (
            Client::new(address("Base URL")).bearer(&key),
            Client::new(address("Admin API")).bearer(ADMIN_TOKEN),
        );
        Tacho { client, admin, key, banner, child, log, folder, adjust }
    }

    /// Restarts it on the same store, with more after its configuration.
    pub fn restart_with(&mut self, settings: &str) {
        let config = std::fs::read_to_string(self.config_file()).unwrap();
        self.restart_as(&(config + settings));
    }

    pub fn restart_as(&mut self, config: &str) {
        if self.child.try_wait().unwrap().is_none() {
            self.terminate();
        }
        self.write_config(config);
        *self = self.another();
    }

    /// Another process with the same configuration, to which a store is moved.
    pub fn another_on(&self, store: &Path) -> Tacho {
        let folder = tempfile::tempdir().unwrap();
        std::fs::rename(store, folder.path().join("data")).unwrap();
        Tacho::start(Arc::new(folder), self.adjust.clone(), self.key.clone())
    }

    /// A command that is pointed at this gateway's data folder.
    pub fn cli(&self, arguments: &[&str]) -> Command {
        let mut command = command();
        command.args(arguments).env("TACHO_DATA_DIR", self.data_dir());
        command
    }

    pub fn chat(&self, body: impl ToString) -> Reply {
        self.client.post(CHAT, body)
    }

    /// The receipt of a reply that has ended. It must be there at once.
    #[track_caller]
    pub fn receipt(&self, reply: &Reply) -> Value {
        let found = self.client.get(&format!("/v1/receipts/{}", reply.id()));
        assert_eq!(found.status, 200, "no receipt for {} {}", reply.status, reply.text());
        found.json()
    }

    /// Every receipt, newest first.
    pub fn receipts(&self) -> Vec<Value> {
        self.every("requests?limit=1000")
    }

    /// Every page of an admin listing.
    pub fn every(&self, listing: &str) -> Vec<Value> {
        let (mut all, mut after) = (Vec::new(), String::new());
        loop {
            let page = self.admin.get(&format!("/admin/v1/{listing}{after}")).json();
            all.extend(page["data"].as_array().unwrap().iter().cloned());
            let Some(next) = page["next"].as_str() else { return all };
            after = format!("&after={next}");
        }
    }

    /// Waits for the receipt of the `number`th request, whose client did not wait for its end.
    #[track_caller]
    pub fn nth_receipt(&self, number: usize) -> Value {
        let receipts =
            eventually(|| Some(self.receipts()).filter(|receipts| receipts.len() >= number));
        assert_eq!(receipts.len(), number, "{receipts:?}");
        receipts[0].clone()
    }

    /// Makes a tenant and a key for it, and returns the key's details.
    #[track_caller]
    pub fn new_key(&self, tenant: &str) -> Value {
        self.admin.post("/admin/v1/tenants", json!({"name": tenant}));
        let reply = self.admin.post("/admin/v1/keys", json!({"tenant": tenant}));
        assert_eq!(reply.status, 201, "{}", reply.text());
        reply.json()
    }

    pub fn cache(&self) -> Value {
        self.admin.get("/metrics/cache").json()
    }

    /// The sum of the samples of a metric whose labels include all of `labels`.
    pub fn metric(&self, name: &str, labels: &[&str]) -> f64 {
        let text = self.admin.get("/metrics").text();
        let is_named =
            |line: &&str| line.strip_prefix(name).is_some_and(|rest| rest.starts_with(['{', ' ']));
        let samples = text
            .lines()
            .filter(is_named)
            .filter(|line| labels.iter().all(|label| line.contains(label)));
        samples.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.log.path()).unwrap()
    }

    pub fn data_dir(&self) -> PathBuf {
        self.folder.path().join("data")
    }

    /// Where its own database and its journals are.
    pub fn store_dir(&self) -> PathBuf {
        self.data_dir().join(if back_end::is_cluster() { "replica" } else { "" })
    }

    pub fn database(&self) -> rusqlite::Connection {
        rusqlite::Connection::open(self.store_dir().join("tacho.db")).unwrap()
    }

    /// The bytes of every file in the data folder.
    pub fn stored_bytes(&self) -> Vec<u8> {
        fn below(path: &Path) -> Vec<u8> {
            match std::fs::read_dir(path) {
                Ok(entries) => entries.flat_map(|entry| below(&entry.unwrap().path())).collect(),
                Err(_) => std::fs::read(path).unwrap_or_default(),
            }
        }
        below(&self.data_dir())
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        eventually(|| self.child.try_wait().unwrap())
    }

    #[track_caller]
    pub fn terminate(&mut self) {
        self.signal(Signal::TERM);
        assert!(self.wait().success(), "{}", self.log());
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Tacho {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            eprintln!(
                "The gateway's log ends:\n{}",
                self.log().lines().rev().take(5).collect::<Vec<_>>().join("\n")
            );
        } else {
            assert!(!self.log().contains("panicked"), "{}", self.log());
        }
    }
}
