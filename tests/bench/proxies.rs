//! The two proxies, each on loopback and in front of the same engine.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, bail};
use rustix::process::{Pid, Signal, kill_process};

pub struct Proxy {
    pub address: SocketAddr,
    /// Empty where the store is not new.
    pub key: String,
    child: Child,
}

impl Proxy {
    /// With its key check, prices, ledger and request log on, as it ships.
    pub fn tacho(folder: &Path, engine: SocketAddr, threads: u16) -> anyhow::Result<Proxy> {
        Proxy::tacho_with(folder, engine, threads, "")
    }

    /// `tables` are added to its configuration.
    pub fn tacho_with(
        folder: &Path,
        engine: SocketAddr,
        threads: u16,
        tables: &str,
    ) -> anyhow::Result<Proxy> {
        let mut config = format!(
            "listen = \"127.0.0.1:0\"\nadmin.listen = \"127.0.0.1:0\"\ndata_dir = \"data\"\nthreads = {threads}\n{tables}\n"
        );
        for (name, kind) in [("plain", "compatible"), ("llama", "llama.cpp")] {
            config += &format!(
                "[[upstreams]]\nname = \"{name}\"\nurl = \"http://{engine}\"\nkind = \"{kind}\"\n\
                 [[models]]\nname = \"{name}\"\nupstreams = [\"{name}\"]\nupstream_model = \"smol\"\n\
                 price = {{ input = 0.10, output = 0.40 }}\n"
            );
        }
        fs::write(folder.join("tacho.toml"), config)?;
        let mut command = Command::new(env!("CARGO_BIN_EXE_tacho"));
        command.args(["serve", "--config"]).arg(folder.join("tacho.toml"));
        let mut child = command
            .stdout(Stdio::piped())
            .stderr(File::create(folder.join("tacho.log"))?)
            .spawn()?;

        let lines = BufReader::new(child.stdout.take().context("no output")?).lines();
        let banner =
            Vec::from_iter(lines.map_while(Result::ok).take_while(|it| !it.contains("Admin API")));
        let field = |name| banner.iter().find_map(|line| Some(line.split_once(name)?.1.trim()));
        let url = field("Base URL").context("Tacho did not start")?;
        let address = url.trim_start_matches("http://").trim_end_matches("/v1").parse()?;
        Ok(Proxy { address, key: field("API key").unwrap_or_default().into(), child })
    }

    /// As lean as it can be set: no log, no key check, nothing written to disk.
    pub async fn nginx(folder: &Path, engine: SocketAddr, workers: u16) -> anyhow::Result<Proxy> {
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path {kind};"))
            .concat();
        let config = format!(
            "daemon off; pid nginx.pid; worker_processes {workers}; events {{ worker_connections 1000; }}
             http {{
               access_log off; {temporary} keepalive_requests 100000000; client_max_body_size 1m; client_body_buffer_size 1m;
               upstream engine {{ server {engine}; keepalive 512; keepalive_requests 100000000; }}
               server {{ listen {address} reuseport; location / {{
                 proxy_pass http://engine; proxy_http_version 1.1; proxy_set_header Connection \"\"; proxy_buffering off;
               }} }}
             }}"
        );
        fs::write(folder.join("nginx.conf"), config)?;
        let child = Command::new("nginx")
            .args(["-e", "stderr", "-c", "nginx.conf", "-p"])
            .arg(folder)
            .spawn();
        let proxy = Proxy {
            address,
            key: "unused".into(),
            child: child.context("cannot run nginx (Debian: apt install nginx-light)")?,
        };
        for _ in 0..100 {
            tokio::time::sleep(Duration::from_millis(50)).await;
            if TcpStream::connect(address).is_ok() {
                return Ok(proxy);
            }
        }
        bail!("nginx did not start")
    }

    pub fn cpu_time(&self) -> anyhow::Result<Duration> {
        cpu_time(self.child.id())
    }
}

/// User and system time of all a process's threads, and of its workers.
pub fn cpu_time(id: u32) -> anyhow::Result<Duration> {
    let mut ticks = 0;
    for process in fs::read_dir("/proc").context("this benchmark needs Linux")?.flatten() {
        let Ok(stat) = fs::read_to_string(process.path().join("stat")) else { continue };
        let Some((_, after_name)) = stat.rsplit_once(") ") else { continue };
        let fields: Vec<&str> = after_name.split(' ').collect();
        let own = id.to_string();
        // proc_pid_stat(5), counting from the state: the parent is at 1, the two times at 11 and 12.
        if process.file_name() == *own || fields[1] == own {
            ticks += fields[11].parse::<u32>()? + fields[12].parse::<u32>()?;
        }
    }
    Ok(Duration::from_millis(10) * ticks)
}

impl Drop for Proxy {
    fn drop(&mut self) {
        let _ = kill_process(Pid::from_child(&self.child), Signal::TERM);
        let _ = self.child.wait();
    }
}

pub fn successful_receipts(folder: &Path) -> anyhow::Result<u64> {
    let database = rusqlite::Connection::open(folder.join("data/tacho.db"))?;
    Ok(database
        .query_row("SELECT count(*) FROM receipts WHERE outcome = 'ok'", [], |row| {
            row.get::<_, u32>(0)
        })?
        .into())
}
