//! An HTTP/1.1 client plain enough to stop reading, hang up or send nonsense at any point.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};

use serde_json::Value;

use super::TIMEOUT;

#[derive(Clone)]
pub struct Client {
    pub address: SocketAddr,
    headers: Vec<(String, String)>,
}

/// A request that has been sent. Dropping it hangs up.
pub struct Call {
    socket: BufReader<TcpStream>,
    reply: Reply,
    ended: bool,
}

#[derive(Debug, Default)]
pub struct Reply {
    pub status: u16,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

impl Client {
    pub fn new(address: SocketAddr) -> Client {
        Client { address, headers: Vec::new() }
    }

    pub fn header(&self, name: &str, value: &str) -> Client {
        let mut client = self.clone();
        client.headers.retain(|(known, _)| known != name);
        client.headers.push((name.into(), value.into()));
        client
    }

    pub fn bearer(&self, key: &str) -> Client {
        self.header("authorization", &format!("Bearer {key}"))
    }

    pub fn get(&self, path: &str) -> Reply {
        self.send("GET", path, "").finish()
    }

    pub fn post(&self, path: &str, body: impl ToString) -> Reply {
        self.send("POST", path, body).finish()
    }

    pub fn patch(&self, path: &str, body: impl ToString) -> Reply {
        self.send("PATCH", path, body).finish()
    }

    pub fn put(&self, path: &str, body: impl ToString) -> Reply {
        self.send("PUT", path, body).finish()
    }

    pub fn delete(&self, path: &str) -> Reply {
        self.send("DELETE", path, "").finish()
    }

    pub fn send(&self, method: &str, path: &str, body: impl ToString) -> Call {
        self.try_send(method, path, body).unwrap()
    }

    pub fn try_send(&self, method: &str, path: &str, body: impl ToString) -> io::Result<Call> {
        self.try_raw(&self.bytes(method, path, &body.to_string()))
    }

    pub fn bytes(&self, method: &str, path: &str, body: &str) -> Vec<u8> {
        format!("{}content-length: {}\r\n\r\n{body}", self.head(method, path), body.len())
            .into_bytes()
    }

    /// Posts a body that need not be text.
    pub fn send_bytes(&self, path: &str, body: &[u8]) -> Call {
        let head = format!("{}content-length: {}\r\n\r\n", self.head("POST", path), body.len());
        self.try_raw(&[head.as_bytes(), body].concat()).unwrap()
    }

    /// The request line and headers, without the blank line that ends them.
    pub fn head(&self, method: &str, path: &str) -> String {
        let headers: String =
            self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        format!("{method} {path} HTTP/1.1\r\nhost: {}\r\n{headers}", self.address)
    }

    pub fn try_raw(&self, bytes: &[u8]) -> io::Result<Call> {
        let mut socket = TcpStream::connect(self.address)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        socket.write_all(bytes)?;
        Ok(Call { socket: BufReader::new(socket), reply: Reply::default(), ended: false })
    }
}

impl Call {
    pub fn socket(&self) -> &TcpStream {
        self.socket.get_ref()
    }

    /// Waits for the status and headers.
    pub fn head(&mut self) -> &Reply {
        self.read_head().unwrap();
        &self.reply
    }

    /// Reads until the body so far contains `text`.
    #[track_caller]
    pub fn read_until(&mut self, text: &str) -> &Reply {
        while memchr::memmem::find(&self.reply.body, text.as_bytes()).is_none() {
            assert!(!self.ended, "the reply ended without {text}: {}", self.reply.text());
            self.read_more().unwrap();
        }
        &self.reply
    }

    pub fn finish(mut self) -> Reply {
        self.try_finish().unwrap()
    }

    /// Reads the rest, and leaves the connection ready for another request.
    pub fn try_finish(&mut self) -> io::Result<Reply> {
        while !self.ended {
            self.read_more()?;
        }
        self.ended = false;
        Ok(std::mem::take(&mut self.reply))
    }

    /// What had come when reading failed.
    pub fn so_far(&self) -> &Reply {
        &self.reply
    }

    fn line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        self.socket.read_line(&mut line)?;
        line.strip_suffix("\r\n").map(str::to_owned).ok_or(io::ErrorKind::UnexpectedEof.into())
    }

    fn read_head(&mut self) -> io::Result<()> {
        if self.reply.status == 0 {
            self.reply.status = self.line()?[9..12].parse().unwrap();
            while let Some((name, value)) = self.line()?.split_once(':') {
                self.reply.headers.push((name.to_lowercase(), value.trim().into()));
            }
        }
        Ok(())
    }

    fn read_more(&mut self) -> io::Result<()> {
        self.read_head()?;
        let is_chunked = self.reply.header("transfer-encoding").is_some();
        let length = if is_chunked {
            usize::from_str_radix(&self.line()?, 16).unwrap()
        } else {
            self.reply.header("content-length").map_or(0, |length| length.parse().unwrap())
        };
        let mut bytes = vec![0; length];
        self.socket.read_exact(&mut bytes)?;
        self.reply.body.extend(bytes);
        if is_chunked {
            self.line()?;
        }
        self.ended = !is_chunked || length == 0;
        Ok(())
    }
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }

    #[track_caller]
    pub fn id(&self) -> &str {
        self.header("x-tacho-request-id").expect("the reply has no request id")
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("not JSON: {}", self.text()))
    }

    /// The JSON events of a stream.
    pub fn events(&self) -> Vec<Value> {
        self.text()
            .lines()
            .filter_map(|line| serde_json::from_str(line.strip_prefix("data:")?).ok())
            .collect()
    }

    pub fn has_done(&self) -> bool {
        self.text().contains("[DONE]")
    }

    /// Asserts an error status with a body in OpenAI's shape, and returns its message.
    #[track_caller]
    pub fn assert_error(&self, status: u16, code: &str) -> String {
        let error = &self.json()["error"];
        assert_eq!((self.status, error["code"].as_str()), (status, Some(code)), "{error}");
        assert!(error["type"].is_string() && error.get("param").is_some(), "{error}");
        error["message"].as_str().unwrap().into()
    }

    /// Asserts a stream that began well and ends with an error event, and returns that error.
    #[track_caller]
    pub fn assert_error_event(&self) -> Value {
        assert!(
            self.status == 200 && !self.has_done() && self.text().ends_with("\n\n"),
            "{}",
            self.text()
        );
        let error = self.events().pop().unwrap()["error"].take();
        assert!(error["message"].is_string(), "{}", self.text());
        error
    }
}
