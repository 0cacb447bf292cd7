//! Writing a file whose size need not be known.

use std::fmt;
use std::io::{self, Read};
use std::time::{Duration, Instant};

use super::background::Background;
use super::{MAX_PLAIN_FILE, WINDOW, check, commit};
use crate::operation::check_value_size;
use crate::{Buffer, Client, Condition, Error, ErrorKind, Expiry, MAX_VALUE, Operation, Stat};
use nvmerail_proto::limits::narrow;
use nvmerail_proto::parts::{PART_SIZE, PartList, UploadId};
use nvmerail_proto::text::Escaped;
use nvmerail_proto::wire::Retention;
use nvmerail_sys::host::random;

/// How long a writer that gives up spends on freeing its parts. The node frees what is left.
const CLEAN_UP_LIMIT: Duration = Duration::from_secs(2);
/// How often a part is sent again where slots can fail over: once for each backup that a slot can have.
const MOST_REPEATS: u64 = 2;

/// A new file for a key, which keeps its old value until [`finish`](Self::finish). Dropping it stores nothing.
///
/// It holds about 128 MiB at most. A file of more than [`MAX_PLAIN_FILE`] bytes goes to all drives at once, in parts.
///
/// ```
/// # let directory = tempfile::tempdir()?;
/// # let scaffold = nvmerail_node::Scaffold::new().drive_size(32 << 20).listen(["tcp://127.0.0.1:0".parse()?]);
/// # let node = nvmerail_node::Node::start(&scaffold.create(directory.path())?)?;
/// # let mut client = nvmerail_client::Client::connect(&node.addresses()[0].to_string())?;
/// # use nvmerail_client::{Condition, Error, FileWriter};
/// let mut writer = FileWriter::new("step-100.pt", Condition::Always);
/// writer.copy_from(&mut client, &b"any io::Read"[..])?;
/// writer.finish(&mut client)?;
///
/// let (file, mut copy) = (client.open("step-100.pt")?.unwrap(), Vec::new());
/// client.read(&file, 0, u64::MAX, |bytes| Ok::<_, Error>(copy.extend_from_slice(bytes)))?;
/// assert_eq!(copy, b"any io::Read");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct FileWriter {
    key: Vec<u8>,
    condition: Condition,
    retention: Retention,
    may_have_parts: bool,
    /// After an error it is that error, so that a file with a hole is never stored.
    contents: Result<Contents, Error>,
}

enum Contents {
    Plain(Vec<u8>),
    InParts(Upload),
}

fn unreadable(cause: io::Error) -> Error {
    Error::new(ErrorKind::Io, cause.to_string())
}

impl FileWriter {
    /// The file is stored only if `condition` holds when it is finished.
    pub fn new(key: impl AsRef<[u8]>, condition: Condition) -> Self {
        Self {
            key: key.as_ref().to_vec(),
            condition,
            retention: Retention::default(),
            may_have_parts: true,
            contents: Ok(Contents::Plain(Vec::new())),
        }
    }

    /// Stores a plain value, which a Redis client can read too. It then holds all of it, and refuses more than [`MAX_VALUE`].
    #[must_use]
    pub fn without_parts(self) -> Self {
        Self { may_have_parts: false, ..self }
    }

    /// Has the file expire. A time that is relative counts from [`finish`](Self::finish).
    #[must_use]
    pub fn expiring(self, expiry: Expiry) -> Self {
        Self { retention: Retention { expiry, ..self.retention }, ..self }
    }

    /// [Pins](Operation::pinned) the file with all of its parts. Call it before the first bytes.
    #[must_use]
    pub fn pinned(self) -> Self {
        Self { retention: Retention { is_pinned: true, ..self.retention }, ..self }
    }

    /// Appends all that `source` has. An error of `source` comes back as [`ErrorKind::Io`].
    pub fn copy_from(&mut self, client: &mut Client, mut source: impl Read) -> Result<(), Error> {
        let contents = std::mem::replace(&mut self.contents, Err(Error::cancelled()));
        self.contents = contents.and_then(|contents| self.append(contents, client, &mut source));
        self.contents.as_ref().map(drop).map_err(Error::clone)
    }

    fn append(
        &self,
        contents: Contents,
        client: &mut Client,
        source: &mut dyn Read,
    ) -> Result<Contents, Error> {
        let mut upload = match contents {
            Contents::InParts(upload) => upload,
            Contents::Plain(mut bytes) => {
                let most = if self.may_have_parts { MAX_PLAIN_FILE } else { MAX_VALUE };
                source.take((most + 1 - bytes.len()) as u64).read_to_end(&mut bytes).map_err(unreadable)?;
                check_value_size(bytes.len() as u64)?;
                if bytes.len() <= most {
                    return Ok(Contents::Plain(bytes));
                }
                check(self.condition, &self.key, client.open(&self.key)?.as_ref())?;
                let keeps_a_pin = self.retention.expiry == Expiry::Keep
                    && client.lifetime(&self.key)?.is_some_and(|old| old.is_pinned());
                let mut upload = Upload::begin(client, &self.key, self.retention.is_pinned || keeps_a_pin)?;
                upload.copy_from(client, &mut &bytes[..])?;
                upload
            }
        };
        upload.copy_from(client, source).map(|()| Contents::InParts(upload))
    }

    /// Makes the key hold the file. Once this returns, the file survives a power cut.
    pub fn finish(self, client: &mut Client) -> Result<Stat, Error> {
        match self.contents? {
            Contents::InParts(upload) => upload.finish(client, self.condition, self.retention),
            Contents::Plain(bytes) => {
                let (old, len) = (client.open(&self.key)?, bytes.len());
                let stored = client
                    .call(
                        Operation::put(&self.key, bytes.into(), len)
                            .only(self.condition)
                            .retained(self.retention),
                    )
                    .result?;
                commit::release(client, old);
                Ok(stored.into())
            }
        }
    }
}

impl fmt::Debug for FileWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FileWriter").field("key", &Escaped(&self.key).to_string()).finish_non_exhaustive()
    }
}

struct Upload {
    key: Vec<u8>,
    /// Its size counts the bytes that have been submitted.
    list: PartList,
    is_pinned: bool,
    background: Background,
    in_flight: usize,
    /// The part that is being filled, and how far.
    next: Option<(Buffer, usize)>,
}

/// The key itself is not written before the last step, so an error of a part leaves nothing in doubt.
fn before_the_commit(key: &[u8], error: Error) -> Error {
    match error.kind() {
        ErrorKind::OutcomeUnknown => {
            let problem = format!(
                "key \"{}\" is unchanged, since a part was not acknowledged; check the node, and try again",
                Escaped(key)
            );
            Error::new(ErrorKind::Connection, problem)
        }
        _ => error,
    }
}

impl Upload {
    fn begin(client: &mut Client, key: &[u8], is_pinned: bool) -> Result<Self, Error> {
        let (upload, aborted) = (UploadId(random()), commit::aborted(key));
        commit::begin(client, upload, is_pinned).map_err(|error| before_the_commit(key, error))?;
        // A heartbeat that fails, as on a full drive, matters only if the upload is then aborted.
        let heartbeat = move |client: &mut Client| match commit::keep_open(client, upload) {
            Ok(false) => Err(aborted.clone()),
            _ => Ok(()),
        };
        Ok(Self {
            key: key.to_vec(),
            list: PartList { upload, size: 0, part_size: PART_SIZE },
            is_pinned,
            background: Background::start(client, heartbeat)?,
            in_flight: 0,
            next: None,
        })
    }

    fn copy_from(&mut self, client: &mut Client, source: &mut dyn Read) -> Result<(), Error> {
        loop {
            let (mut buffer, mut filled) = match self.next.take() {
                Some(begun) => begun,
                None if self.in_flight < WINDOW => (vec![0; PART_SIZE].into(), 0),
                None => (self.wait(client)?, 0),
            };
            while filled < PART_SIZE {
                match source.read(&mut buffer[filled..]) {
                    Ok(0) => {
                        self.next = Some((buffer, filled));
                        return Ok(());
                    }
                    Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                    read => filled += read.map_err(unreadable)?,
                }
            }
            self.submit(buffer, filled)?;
        }
    }

    fn submit(&mut self, buffer: Buffer, len: usize) -> Result<(), Error> {
        let number: u32 = narrow(self.list.size / PART_SIZE as u64);
        if number == u32::MAX {
            return Err(Error::new(ErrorKind::Invalid, "a file has less than 16 PiB; split this one"));
        }
        (self.list.size, self.in_flight) = (self.list.size + len as u64, self.in_flight + 1);
        self.send(number, buffer, 0);
        Ok(())
    }

    /// The tag has the part's number, and above that how often it has been sent before.
    fn send(&self, number: u32, buffer: Buffer, repeats: u64) {
        let len = narrow((self.list.size - u64::from(number) * PART_SIZE as u64).min(PART_SIZE as u64));
        let key = self.list.upload.part_key(number);
        let put = Operation::put_upload(&key, buffer, len).tag(repeats << 32 | u64::from(number));
        self.background.submit(if self.is_pinned { put.pinned() } else { put });
    }

    /// Returns the buffer of a part that is durable.
    fn wait(&mut self, client: &mut Client) -> Result<Buffer, Error> {
        loop {
            let done = self.background.wait(client)?;
            let (number, repeats) = (narrow(done.tag & u64::from(u32::MAX)), done.tag >> 32);
            let may_repeat =
                repeats < MOST_REPEATS && client.map().shards().iter().any(|shard| !shard.backed.is_empty());
            match (done.result, done.buffer) {
                // A part's key only ever gets these bytes, so it may be written twice.
                (Err(error), Some(buffer)) if error.kind() == ErrorKind::OutcomeUnknown && may_repeat => {
                    self.send(number, buffer, repeats + 1)
                }
                (result, buffer) => {
                    self.in_flight -= 1;
                    result.map_err(|error| before_the_commit(&self.key, error))?;
                    return Ok(buffer.expect("a write that succeeds gives its buffer back"));
                }
            }
        }
    }

    fn finish(
        mut self,
        client: &mut Client,
        condition: Condition,
        retention: Retention,
    ) -> Result<Stat, Error> {
        if let Some((buffer, filled @ 1..)) = self.next.take() {
            self.submit(buffer, filled)?;
        }
        while self.in_flight > 0 {
            self.wait(client)?;
        }
        // A heartbeat would undo the seal.
        let spare = self.background.stop();
        let committed = commit::commit(client, &self.list, &self.key, condition, retention);
        if committed.as_ref().is_err_and(|error| error.kind() != ErrorKind::OutcomeUnknown) {
            self.abort(spare);
        }
        Ok(Stat { version: committed?, size: self.list.size })
    }

    fn abort(&self, client: Option<Client>) {
        let (Some(mut client), deadline) = (client, Instant::now() + CLEAN_UP_LIMIT) else { return };
        client.interrupt_when(move || Instant::now() > deadline);
        if let Err(error) = commit::abort(&mut client, self.list.upload, self.list.parts()) {
            tracing::debug!("the parts of an unfinished file are left to the node's sweeper: {error}");
        }
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        // There is none once the commit has begun.
        let client = self.background.stop();
        self.abort(client);
    }
}
