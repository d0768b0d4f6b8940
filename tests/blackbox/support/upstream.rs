//! An upstream that does exactly what a test tells it to, byte by byte.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};

use super::{TIMEOUT, eventually, hello, reserved_port, sleep_ms};

type Script = Arc<dyn Fn(&Received, &mut Wire) + Send + Sync>;

pub struct Upstream {
    pub address: SocketAddr,
    shared: Arc<Shared>,
}

struct Shared {
    on_post: Mutex<Script>,
    on_get: Mutex<Script>,
    posts: Mutex<Vec<Received>>,
    hang_ups: Arc<AtomicUsize>,
    stopped: AtomicBool,
}

#[derive(Clone, Debug)]
pub struct Received {
    pub method: String,
    pub target: String,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
    /// How many requests its connection had carried before.
    pub earlier_on_connection: usize,
}

trait Transport: Read + Write + Send {}

impl<T: Read + Write + Send> Transport for T {}

pub struct Wire {
    socket: BufReader<Box<dyn Transport>>,
    hang_ups: Arc<AtomicUsize>,
    has_head: bool,
    is_open: bool,
}

impl Upstream {
    pub fn start() -> Upstream {
        Upstream::on(reserved_port().0, None)
    }

    pub fn on(socket: socket2::Socket, tls: Option<ServerConfig>) -> Upstream {
        Upstream::listen(socket, tls, |_| {})
    }

    /// Has its scripts in place before anyone can connect.
    pub fn on_with(socket: socket2::Socket, prepare: impl FnOnce(&Upstream)) -> Upstream {
        Upstream::listen(socket, None, prepare)
    }

    fn listen(
        socket: socket2::Socket,
        tls: Option<ServerConfig>,
        prepare: impl FnOnce(&Upstream),
    ) -> Upstream {
        let list_smol =
            |_: &Received, wire: &mut Wire| wire.json(200, json!({"data": [{"id": "smol"}]}));
        let shared = Arc::new(Shared {
            on_post: Mutex::new(Arc::new(|_, wire| hello(wire))),
            on_get: Mutex::new(Arc::new(list_smol)),
            posts: Mutex::default(),
            hang_ups: Arc::default(),
            stopped: AtomicBool::new(false),
        });
        let upstream = Upstream {
            address: socket.local_addr().unwrap().as_socket().unwrap(),
            shared: shared.clone(),
        };
        prepare(&upstream);
        socket.listen(1024).unwrap();
        let listener = TcpListener::from(socket);
        let tls = tls.map(Arc::new);
        std::thread::spawn(move || {
            for socket in
                listener.incoming().flatten().take_while(|_| !shared.stopped.load(Ordering::SeqCst))
            {
                let (shared, tls) = (shared.clone(), tls.clone());
                std::thread::spawn(move || shared.serve(socket, tls));
            }
        });
        upstream
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn answer(&self, script: impl Fn(&mut Wire) + Send + Sync + 'static) {
        self.answer_each(move |_, wire| script(wire));
    }

    pub fn answer_each(&self, script: impl Fn(&Received, &mut Wire) + Send + Sync + 'static) {
        *self.shared.on_post.lock().unwrap() = Arc::new(script);
    }

    pub fn answer_gets(&self, script: impl Fn(&Received, &mut Wire) + Send + Sync + 'static) {
        *self.shared.on_get.lock().unwrap() = Arc::new(script);
    }

    pub fn posts(&self) -> Vec<Received> {
        self.shared.posts.lock().unwrap().clone()
    }

    #[track_caller]
    pub fn last_post(&self) -> Received {
        self.posts().pop().expect("the upstream got no request")
    }

    #[track_caller]
    pub fn wait_for_posts(&self, count: usize) {
        eventually(|| (self.shared.posts.lock().unwrap().len() >= count).then_some(()));
    }

    /// Waits until that many scripts have seen the gateway hang up in [`Wire::stall`].
    #[track_caller]
    pub fn wait_for_hang_ups(&self, count: usize) {
        eventually(|| (self.shared.hang_ups.load(Ordering::SeqCst) >= count).then_some(()));
    }
}

impl Drop for Upstream {
    fn drop(&mut self) {
        self.shared.stopped.store(true, Ordering::SeqCst);
        let _ = TcpStream::connect_timeout(&self.address, Duration::from_secs(1));
    }
}

impl Shared {
    fn serve(&self, socket: TcpStream, tls: Option<Arc<ServerConfig>>) {
        socket.set_nodelay(true).unwrap();
        socket.set_read_timeout(Some(TIMEOUT * 2)).unwrap();
        let transport: Box<dyn Transport> = match tls {
            Some(config) => {
                Box::new(StreamOwned::new(ServerConnection::new(config).unwrap(), socket))
            }
            None => Box::new(socket),
        };
        let mut wire = Wire {
            socket: BufReader::new(transport),
            hang_ups: self.hang_ups.clone(),
            has_head: false,
            is_open: true,
        };
        for earlier in 0.. {
            let Some(received) = wire.read_request(earlier) else { return };
            let is_post = received.method == "POST";
            let script = if is_post { &self.on_post } else { &self.on_get }.lock().unwrap().clone();
            if is_post {
                self.posts.lock().unwrap().push(received.clone());
            }
            wire.has_head = false;
            script(&received, &mut wire);
            if !wire.is_open {
                return;
            }
        }
    }
}

impl Received {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }
}

impl Wire {
    pub fn raw(&mut self, bytes: impl AsRef<[u8]>) -> &mut Wire {
        let socket = self.socket.get_mut();
        self.is_open &= socket.write_all(bytes.as_ref()).and_then(|()| socket.flush()).is_ok();
        self
    }

    /// Starts a chunked reply. Each of `headers` ends in CRLF.
    pub fn head(&mut self, status: u16, headers: &str) -> &mut Wire {
        self.has_head = true;
        self.raw(format!("HTTP/1.1 {status} X\r\ntransfer-encoding: chunked\r\n{headers}\r\n"))
    }

    /// Writes one HTTP chunk.
    pub fn chunk(&mut self, bytes: impl AsRef<[u8]>) -> &mut Wire {
        if !self.has_head {
            self.head(200, "content-type: text/event-stream\r\n");
        }
        match bytes.as_ref() {
            [] => self,
            bytes => {
                self.raw([format!("{:x}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat())
            }
        }
    }

    /// The same, and gives the gateway time to read it before more comes.
    pub fn piece(&mut self, bytes: impl AsRef<[u8]>) -> &mut Wire {
        self.chunk(bytes);
        std::thread::sleep(std::time::Duration::from_micros(200));
        self
    }

    pub fn event(&mut self, data: impl ToString) -> &mut Wire {
        self.chunk(format!("data: {}\n\n", data.to_string()))
    }

    pub fn events(&mut self, events: impl IntoIterator<Item = Value>) -> &mut Wire {
        events.into_iter().fold(self, |wire, event| wire.event(event))
    }

    pub fn pause(&mut self, ms: u64) -> &mut Wire {
        sleep_ms(ms);
        self
    }

    pub fn done(&mut self) {
        self.chunk("").raw("e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n");
    }

    pub fn end(&mut self) {
        self.chunk("").raw("0\r\n\r\n");
    }

    pub fn json(&mut self, status: u16, body: impl ToString) {
        self.whole(status, "content-type: application/json\r\n", body.to_string());
    }

    pub fn whole(&mut self, status: u16, headers: &str, body: impl AsRef<[u8]>) {
        let head = format!(
            "HTTP/1.1 {status} X\r\ncontent-length: {}\r\n{headers}\r\n",
            body.as_ref().len()
        );
        self.raw([head.as_bytes(), body.as_ref()].concat());
    }

    /// Closes the connection with no regard for HTTP.
    pub fn cut(&mut self) {
        self.is_open = false;
    }

    pub fn is_open(&self) -> bool {
        self.is_open
    }

    /// Sends nothing more until the gateway hangs up.
    pub fn stall(&mut self) {
        match self.socket.read(&mut [0]) {
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) => {}
            _ => _ = self.hang_ups.fetch_add(1, Ordering::SeqCst),
        }
        self.cut();
    }

    fn read_request(&mut self, earlier_on_connection: usize) -> Option<Received> {
        let mut lines =
            (&mut self.socket).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let first = lines.next()?;
        let split = |line: String| {
            line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()))
        };
        let headers = lines.filter_map(split).collect();
        let mut words = first.split(' ').map(str::to_owned);
        let (method, target) = (words.next()?, words.next()?);
        let mut received =
            Received { method, target, headers, body: Vec::new(), earlier_on_connection };
        received.body =
            vec![0; received.header("content-length").map_or(0, |length| length.parse().unwrap())];
        self.socket.read_exact(&mut received.body).ok()?;
        Some(received)
    }
}
