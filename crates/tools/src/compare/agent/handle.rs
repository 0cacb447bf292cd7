//! The comparison's side of an agent: starting it, asking it, and seeing that it ends.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;

use super::{AgentRequest, GREETING, MARK, RemoteError};
use crate::ToolError;
use nvmerail_proto::text::shell_word;

const SUBCOMMAND: &str = "compare-agent";
/// It still works after an upgrade has replaced the file.
const THIS_PROGRAM: &str = "/proc/self/exe";
/// Enough to type a password.
const GREETING_LIMIT: Duration = Duration::from_secs(120);
/// What a load may take beyond its time. Its operations have timeouts of their own.
const LOAD_SLACK: Duration = Duration::from_secs(3700);
const STOP_LIMIT: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(50);

/// Dropping it ends the process.
pub struct Agent {
    name: String,
    child: Child,
    answers: Receiver<String>,
    log: File,
    interrupted: Arc<AtomicBool>,
}

impl Agent {
    /// With a config, it can be a node.
    pub fn here(config: Option<&Path>, interrupted: &Arc<AtomicBool>) -> Result<Self, ToolError> {
        let mut command = Command::new(THIS_PROGRAM);
        // In a group of its own, so that Ctrl-C reaches only the process that cleans up.
        command.arg0("nvmerail").args([SUBCOMMAND, "--"]).args(config).process_group(0);
        Self::spawn(if config.is_some() { "the node" } else { "the client" }.to_owned(), command, interrupted)
    }

    /// `wrapper` is a shell command that runs its arguments. It is given this program's own path,
    /// and if that fails, plain `nvmerail`.
    pub fn through(wrapper: &str, interrupted: &Arc<AtomicBool>) -> Result<Self, ToolError> {
        let spawn = |program: &str| {
            let mut command = Command::new("sh");
            command.args(["-c", &format!("{wrapper} \"$@\""), "sh", program, SUBCOMMAND]);
            Self::spawn(format!("the client (`{wrapper} {program}`)"), command, interrupted)
        };
        // Some wrappers hand their arguments to a shell and some do not, so no quoting suits both.
        let own = std::env::current_exe().ok().and_then(|path| path.into_os_string().into_string().ok());
        let first = own.filter(|path| shell_word(path) == *path).map(|path| spawn(&path));
        match first {
            Some(outcome @ (Ok(_) | Err(ToolError::Interrupted))) => outcome,
            _ => spawn("nvmerail").map_err(|error| match error {
                ToolError::Wrong(second) => ToolError::Wrong(format!(
                    "{}{second}; check --client, and that this release of nvmerail is on that machine's PATH",
                    first.and_then(Result::err).map_or_else(String::new, |first| format!("{first}; then "))
                )),
                other => other,
            }),
        }
    }

    fn spawn(name: String, mut command: Command, interrupted: &Arc<AtomicBool>) -> Result<Self, ToolError> {
        let mut start = || {
            let log = File::from(rustix::fs::memfd_create("log", rustix::fs::MemfdFlags::CLOEXEC)?);
            let child =
                command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log.try_clone()?).spawn()?;
            let (lines, answers) = mpsc::channel();
            let mut agent =
                Self { name: name.clone(), child, answers, log, interrupted: Arc::clone(interrupted) };
            let output = BufReader::new(agent.child.stdout.take().expect("it is piped"));
            std::thread::Builder::new().spawn(move || {
                let marked = |line: Vec<u8>| Some(str::from_utf8(&line).ok()?.strip_prefix(MARK)?.to_owned());
                output
                    .split(b'\n')
                    .map_while(Result::ok)
                    .filter_map(marked)
                    .try_for_each(|line| lines.send(line))
            })?;
            io::Result::Ok(agent)
        };
        let mut agent =
            start().map_err(|cause| ToolError::Wrong(format!("cannot start {name} ({cause})")))?;
        match agent.answer::<String>(Some(GREETING_LIMIT))? {
            release if release == GREETING => Ok(agent),
            other => Err(ToolError::Wrong(format!("{name} is nvmerail {other}, and this is {GREETING}"))),
        }
    }

    pub fn ask<T: DeserializeOwned>(&mut self, request: &AgentRequest) -> Result<T, ToolError> {
        let line = serde_json::to_string(request).expect("an order is plain data") + "\n";
        // If it has ended, the wait for its answer says how.
        let _ = self.child.stdin.as_mut().map(|input| input.write_all(line.as_bytes()));
        self.answer(if let AgentRequest::Load { time, .. } = request {
            Some(*time + LOAD_SLACK)
        } else {
            None
        })
    }

    fn answer<T: DeserializeOwned>(&mut self, limit: Option<Duration>) -> Result<T, ToolError> {
        let asked = Instant::now();
        let line = loop {
            let received = self.answers.recv_timeout(POLL);
            match received {
                _ if self.interrupted.load(Ordering::Relaxed) => return Err(ToolError::Interrupted),
                Ok(line) => break line,
                Err(RecvTimeoutError::Disconnected) => return Err(self.exit_error("ended")),
                Err(_) if limit.is_some_and(|limit| asked.elapsed() > limit) => {
                    return Err(self.exit_error("did not answer in time"));
                }
                Err(_) => {}
            }
        };
        let answer: Result<T, RemoteError> = serde_json::from_str(&line).map_err(|cause| {
            ToolError::Wrong(format!("{} gave an answer that makes no sense ({cause})", self.name))
        })?;
        answer.map_err(|RemoteError(message)| ToolError::Wrong(message))
    }

    fn exit_error(&mut self, what: &str) -> ToolError {
        let (status, mut log) = (self.stop(), Vec::new());
        let _ = self.log.rewind().and_then(|()| self.log.read_to_end(&mut log));
        let log = String::from_utf8_lossy(&log);
        let lines: Vec<_> = log.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        let tail = lines[lines.len().saturating_sub(3)..].iter().map(|line| format!("; {line}"));
        ToolError::Wrong(format!("{} {what} ({status}{})", self.name, tail.collect::<String>()))
    }

    /// Returns how it ended.
    fn stop(&mut self) -> String {
        drop(self.child.stdin.take());
        let asked = Instant::now();
        // Not even a kill ends a process that is stuck in a drive.
        while asked.elapsed() < 2 * STOP_LIMIT {
            match self.child.try_wait() {
                Ok(Some(status)) => return status.to_string(),
                Err(cause) => return cause.to_string(),
                Ok(None) if asked.elapsed() > STOP_LIMIT => drop(self.child.kill()),
                Ok(None) => {}
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        format!("process {} is stuck", self.child.id())
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        self.stop();
    }
}
