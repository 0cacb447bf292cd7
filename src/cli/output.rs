//! What a command prints, and its exit status.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::mpsc;
use std::time::Duration;

use serde::Serialize;
use serde_json::{Value, json};

use nvmerail_client::{self as client, ErrorKind, Version};
use nvmerail_node::NodeError;
use nvmerail_proto::config::ConfigError;
use nvmerail_proto::os_error::{explain, spawning};
use nvmerail_proto::text::{Escaped, one_line};
use nvmerail_tools::ToolError;

const FAILED: u8 = 1;
const BAD_USAGE: u8 = 2;
const NO_SUCH_KEY: u8 = 3;

#[derive(Serialize)]
pub struct Failure {
    kind: Value,
    message: String,
    #[serde(skip)]
    status: u8,
    #[serde(skip)]
    is_in_the_report: bool,
}

impl Failure {
    fn new(kind: impl Serialize, status: u8, message: impl Display) -> Self {
        Self { kind: json!(kind), message: one_line(&message.to_string()), status, is_in_the_report: false }
    }

    /// For an outcome that is no success and no fault either, so that it gets no `error:` line.
    pub fn in_the_report(self) -> Self {
        Self { is_in_the_report: true, ..self }
    }

    pub fn usage(message: impl Display) -> Self {
        Self::new("usage", BAD_USAGE, message)
    }

    pub fn damaged(message: impl Display) -> Self {
        Self::new("damaged", FAILED, message)
    }

    pub fn io(message: impl Display) -> Self {
        Self::new("io", FAILED, message)
    }

    pub fn thread(cause: io::Error) -> Self {
        Self::io(format!("cannot start a thread {}", spawning(&cause)))
    }
}

impl From<client::Error> for Failure {
    fn from(error: client::Error) -> Self {
        let status = match error.kind() {
            ErrorKind::NotFound => NO_SUCH_KEY,
            ErrorKind::Invalid => BAD_USAGE,
            _ => FAILED,
        };
        Self::new(error.kind(), status, error)
    }
}

impl From<ConfigError> for Failure {
    fn from(error: ConfigError) -> Self {
        Self::new("config", BAD_USAGE, error)
    }
}

impl From<NodeError> for Failure {
    fn from(error: NodeError) -> Self {
        if error.is_bad_config() {
            Self::new("config", BAD_USAGE, error)
        } else {
            Self::new("node", FAILED, error)
        }
    }
}

impl From<ToolError> for Failure {
    fn from(error: ToolError) -> Self {
        match error {
            ToolError::Node(error) => error.into(),
            ToolError::Client(error) => error.into(),
            ToolError::Usage(problem) => Self::usage(problem),
            other => Self::new("failed", FAILED, other),
        }
    }
}

/// With `--json` it holds the report back, so that a failure can join the same document.
pub struct Output {
    pub json: bool,
    document: Option<Value>,
    is_closed: bool,
}

impl Output {
    pub fn new(json: bool) -> Self {
        Self { json, document: None, is_closed: false }
    }

    pub fn report(&mut self, data: &impl Serialize, text: impl Display) -> Result<(), Failure> {
        if self.json {
            self.document = Some(serde_json::to_value(data).map_err(Failure::io)?);
            return Ok(());
        }
        self.write(text.to_string().as_bytes())
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        let mut stdout = io::stdout().lock();
        let Err(cause) = stdout.write_all(bytes).and_then(|()| stdout.flush()) else { return Ok(()) };
        Self::failure_of_stdout(&cause).map_or(Ok(()), Err).map(|()| self.is_closed = true)
    }

    /// A reader that has gone away is no failure: it has what it wanted.
    pub fn failure_of_stdout(cause: &io::Error) -> Option<Failure> {
        let failure = || Failure::io(format!("cannot write to standard output {}", explain(cause, &[])));
        (cause.kind() != io::ErrorKind::BrokenPipe).then(failure)
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Prints the JSON document now. Nothing more goes to standard output.
    pub fn seal(&mut self) -> Result<(), Failure> {
        let document = self.document.take().filter(|_| std::mem::take(&mut self.json));
        document.map_or(Ok(()), |document| self.write(format!("{document:#}\n").as_bytes()))
    }

    /// The same, but a reader that does not take the document holds the caller up only for `limit`.
    pub fn seal_within(&mut self, limit: Duration) -> Result<(), Failure> {
        let (mut own, (sealed, outcome)) = (std::mem::replace(self, Self::new(false)), mpsc::channel());
        let seal = move || _ = sealed.send(own.seal());
        std::thread::Builder::new().name("output".to_owned()).spawn(seal).map_err(Failure::thread)?;
        outcome.recv_timeout(limit).unwrap_or(Ok(()))
    }

    pub fn finish(mut self, outcome: Result<(), Failure>) -> ExitCode {
        if let Err(failure) = &outcome {
            self.document.get_or_insert_with(|| json!({}))["error"] = json!(failure);
        }
        let sealed = self.seal();
        let Err(failure) = outcome.and(sealed) else { return ExitCode::SUCCESS };
        if !failure.is_in_the_report {
            super::log::report_failure(&failure.message);
        }
        ExitCode::from(failure.status)
    }
}

/// Handles what the parser refused, and `--help`. With `--json` the error joins `document`.
pub fn usage(error: &clap::Error, document: Option<Value>) -> ExitCode {
    let wants_json = std::env::args_os().take_while(|word| word != "--").any(|word| word == "--json");
    if wants_json && error.use_stderr() {
        let text = error.to_string();
        let first_paragraph = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
        return Output { document, ..Output::new(true) }
            .finish(Err(Failure::usage(first_paragraph.split_whitespace().collect::<Vec<_>>().join(" "))));
    }
    let _ = error.print();
    ExitCode::from(if error.use_stderr() { BAD_USAGE } else { 0 })
}

/// A key, in JSON.
#[derive(Serialize)]
pub struct Key {
    /// Escaped if it is not UTF-8, and then `key_hex` has its bytes.
    key: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    key_hex: Option<String>,
}

impl Key {
    pub fn new(key: &[u8]) -> Self {
        match str::from_utf8(key) {
            Ok(text) => Self { key: text.to_owned(), key_hex: None },
            Err(_) => Self { key: Escaped(key).to_string(), key_hex: Some(nvmerail_proto::text::hex(key)) },
        }
    }
}

/// A key and what it holds, in JSON.
#[derive(Serialize)]
pub struct Described {
    #[serde(flatten)]
    key: Key,
    /// A string, since many JSON readers round numbers this large.
    version: String,
    size_bytes: u64,
}

impl Described {
    pub fn new(key: &[u8], version: Version, size_bytes: u64) -> Self {
        Self { key: Key::new(key), version: version.to_string(), size_bytes }
    }
}
