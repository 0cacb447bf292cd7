//! Keeping many values in flight within a bounded amount of memory, in either direction.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use slab::Slab;

use super::{Report, TreeCopy};
use crate::progress;
use nvmerail_client::{Buffer, Client, Error, ErrorKind, MAX_PLAIN_FILE, Operation, Outcome};
use nvmerail_proto::limits::{BLOCK, narrow};
use nvmerail_proto::text::{Size, count, one_line};

const DEPTH: usize = 64;
const MEMORY: usize = 2 * MAX_PLAIN_FILE;

pub struct Item<T> {
    pub key: Vec<u8>,
    pub size: u64,
    pub place: T,
}

/// How one value's turn ended.
pub enum End {
    Copied(u64),
    Skipped,
    Expired,
    /// An earlier run has copied it.
    Resumed,
    /// Its end comes from [`Direction::commit`].
    Deferred,
    /// It gets another turn, with this size.
    Again(u64),
    Failed(String),
    /// The others would fail in the same way.
    Fatal(String),
}

impl End {
    pub fn of_error(subject: impl std::fmt::Display, error: &Error) -> Self {
        use ErrorKind::{ConditionFailed, Corrupt, Invalid, Io};
        let text = format!("{subject}: {error}");
        if matches!(error.kind(), ConditionFailed | Corrupt | Invalid | Io) {
            Self::Failed(text)
        } else {
            Self::Fatal(text)
        }
    }
}

/// Takes note of so many more bytes, and fails once the copy has been interrupted.
pub type Moved<'a> = dyn Fn(usize) -> io::Result<()> + 'a;

pub trait Direction {
    type Place;

    /// `buffer` has space for the item. On an error it is handed back.
    fn begin<'k>(
        &mut self,
        item: &'k Item<Self::Place>,
        buffer: Buffer,
    ) -> Result<Operation<'k>, (End, Buffer)>;

    fn end(&mut self, item: &mut Item<Self::Place>, result: Result<Outcome, Error>, bytes: &[u8]) -> End;

    /// Copies an item that is too large for one buffer. It stops if `moved` fails.
    fn stream(&mut self, client: &mut Client, item: &Item<Self::Place>, moved: &Moved<'_>) -> End;

    /// Whether another item may begin before the next commit.
    fn has_capacity(&self, _in_flight: usize) -> bool {
        true
    }

    /// Ends the items that were deferred.
    fn commit(&mut self) -> Vec<End> {
        Vec::new()
    }
}

/// Registering memory is slow, so buffers come in powers of two and are used again.
#[derive(Default)]
struct Buffers {
    free: Vec<Buffer>,
    lent_bytes: usize,
}

impl Buffers {
    /// `None` until more have come back.
    fn take(&mut self, client: &mut Client, size: u64) -> Result<Option<Buffer>, Error> {
        let len = BLOCK.max(narrow(size)).next_power_of_two();
        let buffer = match self.free.iter().position(|buffer| buffer.len() == len) {
            Some(index) => self.free.swap_remove(index),
            None if self.lent_bytes > 0 && self.lent_bytes + len > MEMORY => return Ok(None),
            None => {
                let free_bytes = |free: &[Buffer]| free.iter().map(|buffer| buffer.len()).sum::<usize>();
                while self.lent_bytes + free_bytes(&self.free) + len > MEMORY && self.free.pop().is_some() {}
                client.buffers(1, len)?.remove(0)
            }
        };
        self.lent_bytes += len;
        Ok(Some(buffer))
    }

    fn give_back(&mut self, buffer: Buffer) {
        self.lent_bytes -= buffer.len();
        self.free.push(buffer);
    }
}

struct Pipeline<'a, D: Direction> {
    direction: &'a mut D,
    waiting: VecDeque<Item<D::Place>>,
    flights: Slab<Item<D::Place>>,
    buffers: Buffers,
    report: &'a mut Report,
    is_hopeless: bool,
    interrupted: &'a AtomicBool,
    /// Items and bytes, for the progress bar.
    done: &'a [AtomicU64; 2],
}

impl<D: Direction> Pipeline<'_, D> {
    /// Returns whether an item got its turn.
    fn begin_next(&mut self, client: &mut Client) -> bool {
        let Some(item) = self.waiting.pop_front() else { return false };
        if item.size > MAX_PLAIN_FILE as u64 {
            return self.stream(client, item);
        }
        let begun = match self.buffers.take(client, item.size) {
            // The limit on locked memory may be lower than ours.
            Ok(None) | Err(_) if !self.flights.is_empty() => {
                self.waiting.push_front(item);
                return false;
            }
            Ok(Some(buffer)) => self.direction.begin(&item, buffer).map_err(|(end, buffer)| {
                self.buffers.give_back(buffer);
                end
            }),
            Ok(None) => {
                Err(End::Fatal("the NIC has kept the buffers of a broken connection; try again".to_owned()))
            }
            Err(error) => Err(End::Fatal(error.to_string())),
        };
        match begun {
            Ok(operation) => {
                client.submit(operation.tag(self.flights.vacant_key() as u64));
                client.flush();
                self.flights.insert(item);
            }
            Err(end) => self.note(item, end),
        }
        true
    }

    /// It goes alone, since it keeps all drives busy and takes all the memory.
    fn stream(&mut self, client: &mut Client, item: Item<D::Place>) -> bool {
        if !self.flights.is_empty() {
            self.waiting.push_front(item);
            return false;
        }
        self.buffers.free.clear();
        let is_interrupted = || self.interrupted.load(Ordering::Relaxed);
        let moved = |bytes: usize| {
            self.done[1].fetch_add(bytes as u64, Ordering::Relaxed);
            if is_interrupted() { Err(io::Error::other("interrupted")) } else { Ok(()) }
        };
        match self.direction.stream(client, &item, &moved) {
            End::Failed(_) if is_interrupted() => self.report.unfinished += 1,
            end => self.note(Item { size: 0, ..item }, end),
        }
        true
    }

    fn note(&mut self, item: Item<D::Place>, end: End) {
        if let End::Again(size) = end {
            return self.waiting.push_front(Item { size, ..item });
        }
        self.count(end);
        self.done[0].fetch_add(1, Ordering::Relaxed);
        self.done[1].fetch_add(item.size, Ordering::Relaxed);
    }

    fn count(&mut self, end: End) {
        let is_an_echo = matches!(end, End::Fatal(_)) && std::mem::replace(&mut self.is_hopeless, true);
        match end {
            _ if is_an_echo => self.report.unfinished += 1,
            End::Again(_) | End::Deferred => {}
            End::Copied(bytes) => {
                (self.report.copied, self.report.bytes) = (self.report.copied + 1, self.report.bytes + bytes)
            }
            End::Skipped => self.report.skipped += 1,
            End::Resumed => self.report.resumed += 1,
            End::Expired => self.report.expired += 1,
            End::Failed(why) | End::Fatal(why) => self.report.failures.push(one_line(&why)),
        }
    }

    /// Returns whether there was anything to commit.
    fn commit(&mut self) -> bool {
        let ends = self.direction.commit();
        let had_any = !ends.is_empty();
        ends.into_iter().for_each(|end| self.count(end));
        had_any
    }
}

impl TreeCopy<'_> {
    pub(super) fn transfer<D: Direction>(
        &mut self,
        direction: &mut D,
        items: Vec<Item<D::Place>>,
        report: &mut Report,
    ) {
        let (values, bytes) = (items.len() as u64, items.iter().map(|item| item.size).sum());
        let done = &[AtomicU64::new(0), AtomicU64::new(0)];
        // A small value takes about as long as a block.
        let effort = |values: u64, bytes: u64| values * BLOCK as u64 + bytes;
        let measure = || {
            let [values_done, bytes_done] = done.each_ref().map(|number| number.load(Ordering::Relaxed));
            let remark = format!("{values_done} done, {}", Size(bytes_done));
            (effort(values_done, bytes_done) / effort(values, bytes).div_ceil(1000).max(1), remark)
        };
        let (waiting, flights, buffers) = (items.into(), Slab::new(), Buffers::default());
        let mut pipeline = Pipeline {
            direction,
            waiting,
            flights,
            buffers,
            report,
            is_hopeless: false,
            interrupted: self.interrupted,
            done,
        };
        progress::show_on_a_terminal(
            &format!("copying {}, {}", count(values, "value"), Size(bytes)),
            measure,
            || {
                loop {
                    while pipeline.flights.len() < DEPTH
                        && pipeline.direction.has_capacity(pipeline.flights.len())
                        && !pipeline.is_hopeless
                        && !self.interrupted.load(Ordering::Relaxed)
                        && pipeline.begin_next(self.client)
                    {}
                    // A sync can outlast the timeout of a request, so none is in flight during a commit.
                    let done = match self.client.wait() {
                        Some(done) => done,
                        None if pipeline.commit() => continue,
                        None => break,
                    };
                    let mut item = pipeline.flights.remove(narrow(done.tag));
                    let end = pipeline.direction.end(
                        &mut item,
                        done.result,
                        done.buffer.as_deref().unwrap_or_default(),
                    );
                    done.buffer.into_iter().for_each(|buffer| pipeline.buffers.give_back(buffer));
                    pipeline.note(item, end);
                }
            },
        );
        pipeline.report.unfinished += pipeline.waiting.len() as u64;
    }
}
