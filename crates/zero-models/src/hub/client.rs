//! The three requests that a download makes of the Hub, each with timeouts and a bounded number of attempts.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use indicatif::ProgressBar;
use serde::Deserialize;
use ureq::http::{Method, Request, Response, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::blob::Blob;
use super::settings::Settings;

/// Failures in a row, with no new byte between them, after which a request is given up.
pub const ATTEMPTS: u32 = 6;
/// The pause after a first failure. Each further one doubles it, unless the Hub says how long to wait.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const REDIRECTS: usize = 10;

/// Why a request failed.
pub enum Failure {
    /// Another attempt may succeed, perhaps after the pause that the Hub asked for.
    Transient(String, Option<Duration>),
    /// The Hub does not have what was asked for, or will not give it to this user.
    Refused(String),
    /// No further attempt would help.
    Permanent(String),
    /// The cache could not be written.
    Disk(io::Error),
}

impl Failure {
    fn transient(cause: impl ToString) -> Self {
        Self::Transient(cause.to_string(), None)
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Transient(cause, _) | Self::Refused(cause) | Self::Permanent(cause) => cause.fmt(f),
            Self::Disk(cause) => cause.fmt(f),
        }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Disk(error)
    }
}

impl From<ureq::Error> for Failure {
    fn from(error: ureq::Error) -> Self {
        use ureq::Error::{BadUri, Http, Io, Rustls, Tls};
        let is_tls = |cause: &io::Error| {
            matches!(
                cause.get_ref().and_then(|inner| inner.downcast_ref()),
                Some(rustls::Error::InvalidCertificate(_))
            )
        };
        let untrusted = || Self::Permanent(format!("{error}; SSL_CERT_FILE names the authorities to trust"));
        match &error {
            BadUri(_) | Http(_) => Self::Permanent(format!("{error}; check HF_ENDPOINT and HF_TOKEN")),
            Rustls(_) | Tls(_) => untrusted(),
            Io(cause) if is_tls(cause) => untrusted(),
            _ => Self::transient(error),
        }
    }
}

/// A connection to one model's repository.
pub struct Client<'a> {
    agent: Agent,
    settings: &'a Settings,
    id: &'a str,
}

impl<'a> Client<'a> {
    /// Proxies are those of the environment, and certificate authorities are the system's.
    pub fn new(settings: &'a Settings, id: &'a str) -> Self {
        #[allow(
            deprecated,
            reason = "it lacks post-quantum key exchange, but the other provider is a long C build"
        )]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(provider));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("zero-partition/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .http_status_as_error(false)
            .max_redirects(0);
        Self { agent: config.build().new_agent(), settings, id }
    }

    /// The commit that `revision` names, and the names of its files.
    pub fn list(&self, revision: &str, attempts: u32) -> Result<(String, Vec<String>), Failure> {
        #[derive(Deserialize)]
        struct Model {
            sha: String,
            #[serde(default)]
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let path = format!("api/models/{}/revision/{}", self.id, escape(revision));
        let model: Model = retry(attempts, |_| {
            let mut response = self.send(Method::GET, &path, None, self.settings.metadata_timeout)?;
            serde_json::from_slice(&response.body_mut().read_to_vec()?)
                .map_err(|error| Failure::transient(format!("its answer does not describe a model: {error}")))
        })?;
        Ok((model.sha, model.siblings.into_iter().map(|file| file.rfilename).collect()))
    }

    /// What a file should hold.
    pub fn describe(&self, commit: &str, name: &str) -> Result<Blob, Failure> {
        let path = self.file_path(commit, name);
        let response =
            retry(ATTEMPTS, |_| self.send(Method::HEAD, &path, None, self.settings.metadata_timeout))?;
        let either = |linked, own| header(&response, linked).or(header(&response, own));
        let size = either("x-linked-size", "content-length").and_then(|size| size.parse().ok());
        let etag = either("x-linked-etag", "etag").map(|etag| {
            etag.trim_start_matches("W/").trim_matches('"').replace(|c: char| !c.is_ascii_alphanumeric(), "-")
        });
        match (etag, size) {
            (Some(etag), Some(size)) if !etag.is_empty() => Ok(Blob { etag, size }),
            _ => Err(Failure::Permanent("it gave no ETag or no size to check the file by".to_owned())),
        }
    }

    /// Completes the file at `partial`, which may hold a start already. It is `blob` if this succeeds.
    pub fn download(
        &self,
        commit: &str,
        name: &str,
        blob: &Blob,
        partial: &Path,
        bar: &ProgressBar,
    ) -> Result<(), Failure> {
        let mut file = File::options().create(true).truncate(false).write(true).open(partial)?;
        let (path, mut furthest) = (self.file_path(commit, name), file.metadata()?.len());
        retry(ATTEMPTS, |failures| {
            let received = self.receive(&path, blob.size, &mut file, bar);
            let held = file.metadata()?.len();
            if held > furthest {
                (furthest, *failures) = (held, 0);
            }
            received?;
            file.sync_all()?;
            if blob.has_hash_of(partial)? {
                return Ok(());
            }
            file.set_len(0)?;
            // A wrong hash costs a whole download, so it counts for more than a dropped connection.
            *failures += ATTEMPTS / 2 - 1;
            Err(Failure::transient("what it sent does not have the file's hash"))
        })
    }

    /// Asks once for the rest of `file`.
    fn receive(&self, path: &str, size: u64, file: &mut File, bar: &ProgressBar) -> Result<(), Failure> {
        let held = file.metadata()?.len();
        if held == size {
            return Ok(());
        }
        let from = (1..size).contains(&held).then_some(held);
        let response = self.send(Method::GET, path, from, self.settings.download_timeout)?;
        // A server that knows no ranges sends it all.
        let mut held = if response.status() == StatusCode::PARTIAL_CONTENT { from.unwrap_or(0) } else { 0 };
        let is_wanted = match header(&response, "content-range") {
            Some(range) => range.starts_with(&format!("bytes {held}-")),
            None => response.body().content_length().is_none_or(|length| length == size - held),
        };
        if !is_wanted {
            return Err(Failure::transient(format!("what it offered is not the file's {size} bytes")));
        }
        file.set_len(held)?;
        file.seek(io::SeekFrom::End(0))?;
        let (mut body, mut piece) = (response.into_body().into_reader().take(size - held), vec![0; 1 << 17]);
        while held < size {
            bar.set_position(held);
            let read = body.read(&mut piece).map_err(Failure::transient)?;
            if read == 0 {
                return Err(Failure::transient(format!("it stopped after {held} of {size} bytes")));
            }
            file.write_all(&piece[..read])?;
            held += read as u64;
        }
        Ok(())
    }

    fn file_path(&self, commit: &str, name: &str) -> String {
        let name: Vec<_> = name.split('/').map(escape).collect();
        format!("{}/resolve/{commit}/{}", self.id, name.join("/"))
    }

    /// A successful response, for the bytes `from` there on. Redirects are followed here, because the token must
    /// reach the endpoint after one, and no other host, port or scheme.
    fn send(
        &self,
        method: Method,
        path: &str,
        from: Option<u64>,
        timeout: Duration,
    ) -> Result<Response<Body>, Failure> {
        let parse = |address: String| address.parse().map_err(|_| ureq::Error::BadUri(address));
        let mut address: Uri = parse(format!("{}/{path}", self.settings.endpoint))?;
        let endpoint = origin(&address);
        for _ in 0..REDIRECTS {
            let mut request = Request::builder().method(&method).uri(&address);
            if let Some(token) = self.settings.token.as_ref().filter(|_| origin(&address) == endpoint) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if let Some(from) = from {
                request = request.header("range", format!("bytes={from}-"));
            }
            let request = (self.agent.configure_request(request.body(()).map_err(ureq::Error::from)?))
                .timeout_resolve(Some(timeout))
                .timeout_connect(Some(timeout))
                .timeout_per_read(Some(timeout))
                .timeout_per_write(Some(timeout));
            let response = self.agent.run(request.build())?;
            let status = response.status();
            // The redirect to a large file's store describes the file. The store's own tags are no hash of it.
            let describes = method == Method::HEAD && header(&response, "x-linked-size").is_some();
            match header(&response, "location") {
                _ if status.is_success() || status.is_redirection() && describes => return Ok(response),
                Some(location) if status.is_redirection() => address = parse(resolve(&address, location))?,
                _ => return Err(failure(&response, origin(&address) == endpoint)),
            }
        }
        Err(Failure::Permanent(format!("it redirected {REDIRECTS} times")))
    }
}

/// Calls `attempt` until it succeeds or has failed `attempts` times. It may change the count of failures.
fn retry<T>(attempts: u32, mut attempt: impl FnMut(&mut u32) -> Result<T, Failure>) -> Result<T, Failure> {
    let mut failures = 0;
    loop {
        match attempt(&mut failures) {
            Err(Failure::Transient(cause, asked)) if failures + 1 < attempts => {
                let pause = asked.unwrap_or(FIRST_PAUSE * (1 << failures)).min(LONGEST_PAUSE);
                tracing::info!("trying the Hub again in {pause:?}: {cause}");
                thread::sleep(pause);
                failures += 1;
            }
            result => return result,
        }
    }
}

fn failure(response: &Response<Body>, is_from_hub: bool) -> Failure {
    let (status, message) = (response.status(), header(response, "x-error-message"));
    let cause = message.map_or(format!("status {status}"), |message| format!("status {status}: {message}"));
    match status.as_u16() {
        401 | 403 | 404 if is_from_hub => Failure::Refused(cause),
        // The store refuses an address that has expired, and the next attempt is given a new one.
        403 | 408 | 429 | 500.. => {
            let asked = header(response, "retry-after").and_then(|seconds| seconds.parse().ok());
            Failure::Transient(cause, asked.map(Duration::from_secs))
        }
        _ => Failure::Permanent(cause),
    }
}

fn header<'r>(response: &'r Response<Body>, name: &str) -> Option<&'r str> {
    response.headers().get(name)?.to_str().ok()
}

fn origin(address: &Uri) -> String {
    let authority = address.authority().map_or("", |authority| authority.as_str());
    format!("{}://{authority}", address.scheme_str().unwrap_or_default())
}

/// Where a redirect from `address` to `location` leads.
fn resolve(address: &Uri, location: &str) -> String {
    if location.starts_with("http://") || location.starts_with("https://") {
        location.to_owned()
    } else if location.starts_with("//") {
        format!("{}:{location}", address.scheme_str().unwrap_or_default())
    } else if location.starts_with('/') {
        format!("{}{location}", origin(address))
    } else {
        format!("{}{}/{location}", origin(address), address.path().rsplit_once('/').unwrap_or_default().0)
    }
}

/// `text` as one segment of an address.
fn escape(text: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    text.bytes().map(|b| if is_plain(b) { char::from(b).into() } else { format!("%{b:02X}") }).collect()
}
