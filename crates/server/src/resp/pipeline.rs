//! A connection's requests in the order of their commands. The worker answers them in any order, and
//! each answer waits here until those before it have become replies.

use std::collections::VecDeque;

use smallvec::SmallVec;

use super::arguments::Arguments;
use super::expiry::Unit;
use super::output::Output;
use super::{Refusal, Span, glob};
use nvmerail_proto::limits::narrow;
use nvmerail_proto::placement::KeyHash;
use nvmerail_proto::wire::{CREDITS, Failure, Lifetime, Listed, Op, Reply, Request, RequestId, Status};
use nvmerail_sys::memory::Slice;

/// Which keys a listing shows.
#[derive(Clone)]
pub struct Filter {
    pub pattern: Box<[u8]>,
    pub wants_strings: bool,
}

impl Filter {
    fn keys_of<'a>(&self, page: &'a [Slice]) -> Vec<&'a [u8]> {
        let listed = Listed::decode_all(page.first().map_or(&[], Slice::bytes))
            .expect("the worker has just encoded it");
        let keys = listed.into_iter().map(|entry| entry.key);
        keys.filter(|key| self.wants_strings && glob::matches(&self.pattern, key)).collect()
    }
}

/// What a request's answer is in its command's reply.
pub enum Role {
    Value,
    /// Empty where the key has no value.
    Range(Span),
    /// A value in an array. The first has the array's length.
    Element(Option<usize>),
    Stored,
    Length,
    Footprint,
    Ttl(Unit),
    Type,
    /// One of the keys that a command counts. The last replies for all.
    Counted {
        is_last: bool,
    },
    Page(Filter),
    /// A step of a command, which goes on by its [`StepResult`]. If it is a page, these keys are gathered.
    Step(Option<Filter>),
    /// Its command is answered otherwise.
    Muted,
}

/// The status and the size of the last step's reply, or the first failure of any.
pub type StepResult = Result<(Status, u64), Failure>;

struct Part {
    role: Role,
    /// It is about the whole shard, so nothing may begin beside it.
    is_exclusive: bool,
    /// The key that it may still change.
    writes: Option<KeyHash>,
    pieces: SmallVec<[Slice; 1]>,
    size: u64,
    lifetime: Lifetime,
    /// From the last reply.
    outcome: Option<Result<Status, Failure>>,
    has_begun: bool,
}

pub struct Pipeline {
    parts: VecDeque<Part>,
    first_id: u32,
    writes: usize,
    /// The last part's command is still being read, so its reply must wait.
    pub holds_last: bool,
    /// Of the command that is counting keys: how many so far, or its first failure.
    tally: Result<u64, Failure>,
    /// The first value of the latest array failed, and that error has been the whole reply.
    is_array_refused: bool,
    /// Why a reply that has begun cannot be completed.
    pub broken_reply: Option<Failure>,
    pub step_result: Option<StepResult>,
    pub gathered_keys: Arguments,
}

pub fn refusal_for(Failure { status, text }: &Failure) -> Refusal {
    Refusal(match status {
        Status::Full => format!("OOM {text}"),
        Status::Moved => text.clone(),
        Status::OutcomeUnknown => format!("ERR the write may or may not have happened: {text}"),
        _ => format!("ERR {text}"),
    })
}

impl Pipeline {
    pub fn new() -> Self {
        Self {
            parts: VecDeque::new(),
            first_id: 0,
            writes: 0,
            holds_last: false,
            tally: Ok(0),
            is_array_refused: false,
            broken_reply: None,
            step_result: None,
            gathered_keys: Arguments::default(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    /// How many more requests may begin.
    pub fn room(&self) -> usize {
        if self.parts.front().is_some_and(|part| part.is_exclusive) { 0 } else { CREDITS - self.parts.len() }
    }

    /// Whether a request for this key may begin. A read is looked up before any later request, so only writes
    /// hold up what follows them.
    pub fn admits(&self, key: &[u8]) -> bool {
        let is_written = |hash| self.parts.iter().any(|part| part.writes == Some(hash));
        self.room() > 0 && !(self.writes > 0 && is_written(KeyHash::of(key)))
    }

    pub fn admits_a_snapshot(&self) -> bool {
        self.room() > 0 && self.writes == 0
    }

    pub fn push(&mut self, role: Role, request: &Request<'_>) -> RequestId {
        // A step that is a STAT may delete an expired key.
        let may_write = request.op.is_write() || (request.op == Op::Stat && matches!(role, Role::Step(_)));
        let writes = may_write.then(|| KeyHash::of(request.key));
        self.writes += usize::from(may_write);
        self.parts.push_back(Part {
            role,
            is_exclusive: !request.op.is_on_key(),
            writes,
            lifetime: Lifetime::default(),
            pieces: SmallVec::new(),
            size: 0,
            outcome: None,
            has_begun: false,
        });
        RequestId(self.first_id.wrapping_add(narrow(self.parts.len() - 1)))
    }

    pub fn is_last_answered(&self) -> bool {
        self.parts.back().is_none_or(|part| part.outcome.is_some())
    }

    pub fn mute_last(&mut self) {
        self.parts.back_mut().into_iter().for_each(|part| part.role = Role::Muted);
    }

    pub fn holds_memory(&self) -> bool {
        self.parts.iter().any(|part| !part.pieces.is_empty())
    }

    pub fn memory(&self) -> usize {
        self.parts.capacity() * size_of::<Part>() + self.gathered_keys.memory()
    }

    pub fn slices(&mut self) -> impl Iterator<Item = &mut Slice> {
        self.parts.iter_mut().flat_map(|part| &mut part.pieces)
    }

    pub fn note(&mut self, reply: &Reply<'_>, payload: Option<Slice>) {
        // After a broken reply there are none.
        let Some(part) = self.parts.get_mut(reply.id.0.wrapping_sub(self.first_id) as usize) else { return };
        part.pieces.extend(payload);
        part.size = reply.size;
        if !reply.more {
            self.writes -= usize::from(part.writes.take().is_some());
            let outcome = part.outcome.insert(match reply.status {
                Status::Ok | Status::NotFound | Status::ConditionFailed => Ok(reply.status),
                status => Err(status.because(String::from_utf8_lossy(reply.text))),
            });
            match &part.role {
                Role::Ttl(_) => part.lifetime = Lifetime::decode(reply.text),
                Role::Step(filter) => {
                    for key in filter.iter().flat_map(|filter| filter.keys_of(&part.pieces)) {
                        self.gathered_keys.extend(key);
                        self.gathered_keys.end_one();
                    }
                    if !matches!(self.step_result, Some(Err(_))) {
                        self.step_result = Some(outcome.clone().map(|status| (status, reply.size)));
                    }
                }
                _ => {}
            }
        }
    }

    /// Writes what can be written of the replies whose turn has come.
    pub fn drain(&mut self, output: &mut Output) {
        while self.parts.len() > usize::from(self.holds_last) {
            let mut part = self.parts.pop_front().expect("it is not empty");
            if !self.write(&mut part, output) {
                return self.parts.push_front(part);
            }
            self.first_id = self.first_id.wrapping_add(1);
            if self.broken_reply.is_some() {
                self.parts.clear();
            }
        }
    }

    /// Returns whether the part is done.
    fn write(&mut self, part: &mut Part, output: &mut Output) -> bool {
        if matches!(part.role, Role::Element(None)) && self.is_array_refused {
            part.pieces.clear();
            return part.outcome.is_some();
        }
        self.is_array_refused = false;
        match (part.outcome.take(), &part.role) {
            (None, Role::Value | Role::Range(_) | Role::Element(_)) if !part.pieces.is_empty() => {
                part.write_pieces(output);
                return false;
            }
            (None, _) => return false,
            (Some(_), Role::Muted | Role::Step(_)) => {}
            (Some(outcome), &Role::Counted { is_last }) => self.count(outcome, is_last, output),
            (Some(Err(failure)), role) if part.has_begun || matches!(role, Role::Element(None)) => {
                self.broken_reply = Some(failure)
            }
            (Some(Err(failure)), role) => {
                output.error(&refusal_for(&failure));
                self.is_array_refused = matches!(role, Role::Element(_));
            }
            (Some(Ok(status)), _) => part.write_whole(status == Status::Ok, output),
        }
        true
    }

    fn count(&mut self, outcome: Result<Status, Failure>, is_last: bool, output: &mut Output) {
        self.tally = std::mem::replace(&mut self.tally, Ok(0)).and_then(|count| match outcome {
            // The client would run all of it again, and miss what has been counted.
            Err(Failure { status: Status::Moved, .. }) if count > 0 => Err(Status::Unavailable
                .because("the keys' slot moved halfway through the command; send it again")),
            _ => Ok(count + u64::from(outcome? == Status::Ok)),
        });
        if is_last {
            match std::mem::replace(&mut self.tally, Ok(0)) {
                Ok(count) => output.integer(count),
                Err(failure) => output.error(&refusal_for(&failure)),
            }
        }
    }
}

impl Part {
    fn write_array_head(&self, output: &mut Output) {
        if let Role::Element(Some(len)) = self.role {
            output.array(len);
        }
    }

    fn write_pieces(&mut self, output: &mut Output) {
        if !std::mem::replace(&mut self.has_begun, true) {
            self.write_array_head(output);
            let span = if let Role::Range(span) = self.role { span } else { Span::ALL };
            output.begin_bulk(span.within(narrow(self.size)).len());
        }
        self.pieces.drain(..).for_each(|piece| output.payload(piece));
    }

    /// `is_found` is false for a key with no value, and for a condition that does not hold.
    fn write_whole(&mut self, is_found: bool, output: &mut Output) {
        match &self.role {
            Role::Value | Role::Element(_) | Role::Stored | Role::Footprint if !is_found => {
                self.write_array_head(output);
                output.null();
            }
            Role::Value | Role::Element(_) | Role::Range(_) => {
                self.write_pieces(output);
                output.end_bulk();
            }
            Role::Stored => output.simple("OK"),
            Role::Length | Role::Footprint => output.integer(self.size),
            Role::Ttl(unit) => output.integer(if is_found { unit.tell(self.lifetime) } else { -2 }),
            Role::Type => output.simple(if is_found { "string" } else { "none" }),
            Role::Page(filter) => {
                let keys = filter.keys_of(&self.pieces);
                output.array(2);
                output.bulk(self.size.to_string()).array(keys.len());
                keys.iter().for_each(|key| _ = output.bulk(key));
            }
            Role::Counted { .. } | Role::Step(_) | Role::Muted => {
                unreachable!("they have no reply of their own")
            }
        }
    }
}
