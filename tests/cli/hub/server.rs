//! A stand-in for the Hub, with a store of large files on a second port, and faults on request.

use std::collections::{HashMap, VecDeque};
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::json;

pub const ID: &str = "someone/tiny";
pub const TOKEN: &str = "made-up-token";

/// What goes wrong with one download.
#[derive(Clone, Copy)]
pub enum Fault {
    Status(u16),
    /// Success, but with a gateway's page for a body.
    Page,
    /// The connection is closed, or falls silent, after this many bytes.
    Cut(usize),
    Stall(usize),
    /// One bit is wrong.
    Flip,
    NoRanges,
}

#[derive(Default)]
pub struct State {
    folder: PathBuf,
    store: String,
    /// What `main` names. Files are served by commit only.
    pub commit: String,
    pub down: bool,
    /// Each file that was asked for, and from which byte.
    pub downloads: Vec<(String, usize)>,
    pub store_saw_token: bool,
    /// Connections that came as to a proxy.
    pub tunnels: usize,
    faults: HashMap<String, VecDeque<Fault>>,
    stalled: Vec<TcpStream>,
}

pub struct Hub {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

impl Hub {
    pub fn serve(folder: PathBuf) -> Self {
        let state = Arc::new(Mutex::new(State { folder, commit: "a".repeat(40), ..State::default() }));
        let [endpoint, store] = [(); 2].map(|()| {
            let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), state.clone());
            let address = format!("http://{}", listener.local_addr().unwrap());
            thread::spawn(move || {
                listener.incoming().for_each(|stream| state.lock().unwrap().answer(stream.unwrap()))
            });
            address
        });
        state.lock().unwrap().store = store;
        Self { endpoint, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Sets what happens to the next downloads of a file.
    pub fn plan(&self, name: &str, faults: &[Fault]) {
        self.state().faults.insert(name.to_owned(), faults.iter().copied().collect());
    }

    pub fn starts_of(&self, name: &str) -> Vec<usize> {
        self.state().downloads.iter().filter(|file| file.0 == name).map(|file| file.1).collect()
    }

    pub fn downloads_of(&self, name: &str) -> usize {
        self.starts_of(name).len()
    }
}

impl State {
    pub fn etag(&self, name: &str) -> String {
        let content = fs::read(self.folder.join(name)).unwrap();
        let hash = if name.ends_with(".safetensors") {
            digest(&SHA256, &content)
        } else {
            digest(
                &SHA1_FOR_LEGACY_USE_ONLY,
                &[format!("blob {}\0", content.len()).into_bytes(), content].concat(),
            )
        };
        hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
    }

    fn answer(&mut self, mut stream: TcpStream) {
        let head: Vec<_> = BufReader::new(&stream)
            .lines()
            .map_while(Result::ok)
            .take_while(|line| !line.is_empty())
            .collect();
        let [method, path, _] = head[0].split(' ').collect::<Vec<_>>()[..] else { panic!("{head:?}") };
        let has_token = head.iter().any(|line| line.ends_with(&format!("Bearer {TOKEN}")));
        let from =
            head.iter().find_map(|line| line.strip_prefix("range: bytes=")?.strip_suffix('-')?.parse().ok());
        let file = path.strip_prefix(&format!("/{ID}/resolve/{}/", self.commit));
        let revision = path.strip_prefix(&format!("/api/models/{ID}/revision/"));

        if method == "CONNECT" {
            self.tunnels += 1;
            stream.write_all(b"HTTP/1.1 200 -\r\n\r\n").unwrap();
            self.answer(stream);
        } else if self.down {
            reply(&stream, 503, "Retry-After: 0\r\n", 0, b"");
        } else if let Some(name) = path.strip_prefix("/store/") {
            self.store_saw_token |= has_token;
            self.send(stream, name, from);
        } else if !has_token {
            reply(&stream, 401, "", 0, b"");
        } else if revision == Some("main") || revision == Some(&self.commit) {
            let names = zero_models::files::companions(&self.folder).unwrap().into_iter();
            let names = names.chain(["config.json", "model.safetensors", "README.md"].map(str::to_owned));
            let files: Vec<_> = names.map(|name| json!({"rfilename": name})).collect();
            let body = json!({"id": ID, "sha": self.commit, "siblings": files}).to_string();
            reply(&stream, 200, "", body.len(), body.as_bytes());
        } else if let Some(name) = file.filter(|name| name.ends_with(".safetensors")) {
            let (store, etag, size) = (&self.store, self.etag(name), self.size(name));
            let headers = format!(
                "Location: {store}/store/{name}\r\nX-Linked-Etag: \"{etag}\"\r\nX-Linked-Size: {size}\r\n"
            );
            reply(&stream, 302, &headers, 0, b"");
        } else if let Some(name) = file {
            reply(&stream, 307, &format!("Location: /api/resolve-cache/{name}\r\n"), 0, b"");
        } else if let Some(name) = path.strip_prefix("/api/resolve-cache/") {
            match method {
                "HEAD" => {
                    reply(&stream, 200, &format!("ETag: W/\"{}\"\r\n", self.etag(name)), self.size(name), b"")
                }
                _ => self.send(stream, name, from),
            }
        } else {
            reply(&stream, 404, "", 0, b"");
        }
    }

    fn size(&self, name: &str) -> usize {
        fs::metadata(self.folder.join(name)).unwrap().len() as usize
    }

    fn send(&mut self, stream: TcpStream, name: &str, from: Option<usize>) {
        self.downloads.push((name.to_owned(), from.unwrap_or(0)));
        let fault = self.faults.get_mut(name).and_then(VecDeque::pop_front);
        let mut body = fs::read(self.folder.join(name)).unwrap();
        let (status, headers, from) = match from.filter(|_| !matches!(fault, Some(Fault::NoRanges))) {
            Some(from) => {
                (206, format!("Content-Range: bytes {from}-{}/{}\r\n", body.len() - 1, body.len()), from)
            }
            None => (200, String::new(), 0),
        };
        let body = &mut body[from..];
        body[0] ^= u8::from(matches!(fault, Some(Fault::Flip)));
        match fault {
            Some(Fault::Status(status)) => reply(&stream, status, "Retry-After: 0\r\n", 2, b"{}"),
            Some(Fault::Page) => reply(&stream, 200, "", 6, b"<html>"),
            Some(Fault::Cut(sent) | Fault::Stall(sent)) => {
                reply(&stream, status, &headers, body.len(), &body[..sent])
            }
            _ => reply(&stream, status, &headers, body.len(), body),
        }
        self.stalled.extend(matches!(fault, Some(Fault::Stall(_))).then_some(stream));
    }
}

fn reply(mut stream: &TcpStream, status: u16, headers: &str, length: usize, body: &[u8]) {
    let head =
        format!("HTTP/1.1 {status} -\r\n{headers}Content-Length: {length}\r\nConnection: close\r\n\r\n");
    // A client may hang up on an answer that it does not want.
    let _ = stream.write_all(&[head.as_bytes(), body].concat());
}
