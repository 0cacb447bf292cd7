//! One client's commands, from their bytes to those of their replies. It does no I/O.

use super::arguments::{Arguments, Excess, SMALL_COMMAND, Violation};
use super::catalogue::{self, Local, Verb};
use super::client::Client;
use super::cluster::View;
use super::input::Input;
use super::output::Output;
use super::parser::{MAX_COMMAND, Parsed, Parser};
use super::pipeline::{Pipeline, Role};
use super::plan::{self, Plan};
use super::upload::Upload;
use super::{Host, Refusal, Span, glob, is, local};
use crate::{ClientId, ConnectionId, Fetch, Sink};
use nvmerail_proto::limits::BLOCK;
use nvmerail_proto::limits::narrow;
use nvmerail_proto::slots::Slot;
use nvmerail_proto::text::Size;
use nvmerail_proto::wire::{Op, Reply, Request, Status};
use nvmerail_sys::memory::Slice;

/// So that one client's pipeline cannot hold up the loop.
const STEPS_PER_TURN: usize = 512;
const MOST_WRONG_PASSWORDS: u8 = 5;
const SCAN_BYTES: usize = BLOCK;

enum Phase {
    Reading,
    /// A command has been read, and has not been handed on in full.
    Holding(Plan),
    Uploading(Upload),
    /// No further command is read. The replies that are due still leave.
    Ending,
}

pub struct RespSession {
    pub input: Input,
    pub output: Output,
    pub client: Client,
    /// Why it is closing, until that has been logged.
    pub close_cause: Option<String>,
    pub id: ConnectionId,
    /// From when the client is authenticated until the worker is told of the end.
    client_id: Option<ClientId>,
    parser: Parser,
    pipeline: Pipeline,
    phase: Phase,
    /// Fetches for a SET whose stream has ended.
    unwanted: Vec<u64>,
    /// After a MULTI. The client may not have seen the refusal yet, and count on a transaction.
    is_in_transaction: bool,
}

impl RespSession {
    pub fn new(id: ConnectionId, client: Client) -> Self {
        Self {
            input: Input::new(),
            output: Output::default(),
            client,
            close_cause: None,
            id,
            client_id: None,
            parser: Parser::default(),
            pipeline: Pipeline::new(),
            phase: Phase::Reading,
            unwanted: Vec::new(),
            is_in_transaction: false,
        }
    }

    /// Goes on until it must wait, or its output has this backlog. Returns whether it wants another turn.
    pub fn advance(&mut self, host: &Host, backlog: usize, sink: &mut dyn Sink) -> bool {
        self.unwanted.drain(..).for_each(|tag| sink.fetched(tag, None));
        if let Some(failure) = self.pipeline.broken_reply.take() {
            self.close_cause = Some(format!("its reply had begun when {}", failure.text));
            self.end(sink);
        }
        for _ in 0..STEPS_PER_TURN {
            if self.client_id.is_none()
                && self.client.is_authenticated
                && !matches!(self.phase, Phase::Ending)
            {
                self.client_id = Some(sink.opened(self.id));
            }
            let has_moved;
            (self.phase, has_moved) = match std::mem::replace(&mut self.phase, Phase::Ending) {
                Phase::Reading if self.output.backlog() >= backlog => (Phase::Reading, false),
                Phase::Reading => self.read_command(host, sink),
                Phase::Holding(plan) if self.output.backlog() >= backlog || !self.is_ready_for(&plan) => {
                    (Phase::Holding(plan), false)
                }
                Phase::Holding(plan) => (self.execute(plan, host, sink), true),
                Phase::Uploading(upload) => self.upload(upload, sink),
                Phase::Ending => {
                    self.input.consume(self.input.bytes().len());
                    (Phase::Ending, false)
                }
            };
            if !has_moved {
                return false;
            }
        }
        true
    }

    fn parse(&mut self) -> Result<Parsed, Violation> {
        let mut rest = self.input.bytes();
        let parsed = self.parser.parse(&mut rest, self.client.is_authenticated);
        self.input.consume(self.input.bytes().len() - rest.len());
        parsed
    }

    fn read_command(&mut self, host: &Host, sink: &dyn Sink) -> (Phase, bool) {
        let plan = match self.parse() {
            Ok(Parsed::Incomplete) if self.input.is_last => return (Phase::Ending, true),
            Ok(Parsed::Incomplete) => return (Phase::Reading, false),
            Ok(Parsed::Command) => self.plan(host, sink).unwrap_or_else(Plan::Refuse),
            Ok(Parsed::Value(len)) => Plan::Upload(len),
            Err(violation) => disconnect_for(violation),
        };
        (Phase::Holding(plan), true)
    }

    fn plan(&mut self, host: &Host, sink: &dyn Sink) -> Result<Plan, Refusal> {
        let arguments = &self.parser.arguments;
        check_size(arguments)?;
        let spec = match (catalogue::recognise(arguments), &arguments[0]) {
            (Ok(spec), _) => spec,
            // A web page can make a browser post commands to a port of the browser's own machine.
            (_, name) if is(name, "post") || is(name, "host:") => {
                return Ok(disconnect_for(Violation(
                    "this port speaks the Redis protocol, not HTTP; check the address",
                )));
            }
            (Err(refusal), name) => {
                self.is_in_transaction |= is(name, "multi");
                self.is_in_transaction &= !is(name, "exec") && !is(name, "discard");
                return Err(refusal);
            }
        };
        if !self.client.is_authenticated && !spec.is_allowed_before_auth() {
            return Err(Refusal::new("NOAUTH Authentication required."));
        }
        check_outside(self.is_in_transaction && spec.writes())?;
        Plan::of(spec, arguments, &View { host, local: self.client.local }, sink)
    }

    fn is_ready_for(&self, plan: &Plan) -> bool {
        match plan {
            // These write their replies at once, or look at every key.
            Plan::Refuse(_) | Plan::Disconnect(_) | Plan::Local(_) | Plan::Scan { .. } => {
                self.pipeline.is_empty()
            }
            Plan::EachKey { keys, .. } => self.pipeline.admits(&self.parser.arguments[keys.start]),
            Plan::Range(_) | Plan::Set(_) | Plan::Upload(_) => {
                self.pipeline.admits(&self.parser.arguments[1])
            }
        }
    }

    fn execute(&mut self, plan: Plan, host: &Host, sink: &mut dyn Sink) -> Phase {
        let Self { parser: Parser { arguments, .. }, pipeline, client_id, .. } = self;
        let mut ask = |role, request: Request<'_>, key: &[u8], inline: &[u8], sink: &mut dyn Sink| {
            let id = pipeline.push(role, (!request.op.only_reads()).then_some(key));
            sink.request(
                client_id.expect("only a trusted client gets this far"),
                &Request { id, key, ..request },
                inline,
            );
        };
        let plain = |op| Request { op, ..Request::default() };
        match plan {
            Plan::Refuse(refusal) => self.output.error(&refusal),
            Plan::Disconnect(refusal) => {
                self.output.error(&refusal);
                self.close_cause = Some(refusal.0);
                return Phase::Ending;
            }
            Plan::Local(local) => return self.answer(local, host, sink),
            Plan::EachKey { verb, keys } => {
                let (is_last, len) = (keys.len() == 1, (keys.start == 1).then_some(keys.len()));
                let (role, request) = match verb {
                    Verb::Get => (Role::Value, Span::ALL.request()),
                    Verb::Mget => (Role::Element(len), Span::ALL.request()),
                    Verb::Delete => (Role::Counted { is_last }, plain(Op::Delete)),
                    Verb::Exists => (Role::Counted { is_last }, plain(Op::Stat)),
                    Verb::Type => (Role::Type, plain(Op::Stat)),
                    Verb::Strlen => (Role::Length, plain(Op::Stat)),
                    _ => unreachable!("the others have plans of their own"),
                };
                ask(role, request, &arguments[keys.start], &[], sink);
                if !is_last {
                    return Phase::Holding(Plan::EachKey { verb, keys: keys.start + 1..keys.end });
                }
            }
            Plan::Range(span) => ask(Role::Range(span), span.request(), &arguments[1], &[], sink),
            Plan::Set(condition) => {
                let request = Request { condition, length: arguments[2].len() as u64, ..plain(Op::Put) };
                ask(Role::Stored, request, &arguments[1], &arguments[2], sink);
            }
            Plan::Scan { cursor, count, filter } => {
                let request =
                    Request { offset: cursor, length: count, capacity: SCAN_BYTES, ..plain(Op::List) };
                ask(Role::Page(filter.clone()), request, glob::literal_prefix(&filter.pattern), &[], sink);
            }
            Plan::Upload(len) => {
                let view = View { host, local: self.client.local };
                let refusal = check_outside(self.is_in_transaction)
                    .and_then(|()| plan::route(arguments.from(1), &view, sink))
                    .err();
                if refusal.is_none() {
                    let request = Request { length: len as u64, ..plain(Op::Put) };
                    ask(Role::Stored, request, &arguments[1], &[], sink);
                    self.pipeline.holds_last = true;
                }
                return Phase::Uploading(Upload::new(len, refusal));
            }
        }
        Phase::Reading
    }

    fn answer(&mut self, local: Local, host: &Host, sink: &dyn Sink) -> Phase {
        let Self { parser: Parser { arguments, .. }, output, client, .. } = self;
        if let Err(refusal) = local::answer(local, arguments, client, host, sink, output) {
            output.error(&refusal);
        }
        if client.wrong_passwords == MOST_WRONG_PASSWORDS {
            self.close_cause =
                Some("it sent wrong passwords; give it the one in `redis.password_file`".to_owned());
            return Phase::Ending;
        }
        if local == Local::Quit { Phase::Ending } else { Phase::Reading }
    }

    fn upload(&mut self, mut upload: Upload, sink: &mut dyn Sink) -> (Phase, bool) {
        let bytes = self.input.bytes();
        let parsed = if upload.left == 0 {
            self.parse()
        } else if bytes.is_empty() {
            Ok(Parsed::Incomplete)
        } else {
            let mut count = bytes.len().min(upload.left);
            if upload.refusal.is_some() || self.pipeline.is_last_answered() {
                upload.left -= count;
            } else {
                count = count.min(upload.unfilled().len());
                upload.unfilled()[..count].copy_from_slice(&bytes[..count]);
                upload.note_filled(count, sink);
            }
            self.input.consume(count);
            return (Phase::Uploading(upload), count > 0);
        };
        let (arguments, has_request) = (&self.parser.arguments, upload.refusal.is_none());
        let next = match parsed {
            Ok(Parsed::Incomplete) if self.input.is_last => Phase::Ending,
            Ok(Parsed::Incomplete) => return (Phase::Uploading(upload), false),
            Ok(_) => {
                match (check_size(arguments).and_then(|()| plan::condition(arguments)), upload.refusal.take())
                {
                    (Err(refusal), _) | (_, Some(refusal)) => Phase::Holding(Plan::Refuse(refusal)),
                    (Ok(condition), None) => {
                        upload.finish(condition, sink);
                        self.release_last();
                        return (Phase::Reading, true);
                    }
                }
            }
            Err(violation) => Phase::Holding(disconnect_for(violation)),
        };
        if has_request {
            upload.cancel(sink);
            self.pipeline.mute_last();
            self.release_last();
        }
        (next, true)
    }

    fn release_last(&mut self) {
        self.pipeline.holds_last = false;
        self.pipeline.drain(&mut self.output);
    }

    /// The upload whose bytes can be read straight from the socket now.
    pub fn open_upload(&mut self) -> Option<&mut Upload> {
        let Phase::Uploading(upload) = &mut self.phase else { return None };
        (self.input.bytes().is_empty() && !self.input.is_last && !upload.unfilled().is_empty())
            .then_some(upload)
    }

    /// A request that has waited for its slot may find that it has moved. The reply's size is then that slot.
    pub fn on_reply_from(&mut self, host: &Host, reply: &Reply<'_>, payload: Option<Slice>) {
        if reply.status != Status::Moved {
            return self.on_reply(reply, payload);
        }
        let Refusal(text) = View { host, local: self.client.local }.redirect(Slot(narrow(reply.size)));
        self.on_reply(&Reply { text: text.as_bytes(), ..*reply }, payload);
    }

    pub fn on_reply(&mut self, reply: &Reply<'_>, payload: Option<Slice>) {
        self.pipeline.note(reply, payload);
        self.pipeline.drain(&mut self.output);
    }

    pub fn on_fetch(&mut self, fetch: Fetch) {
        match &mut self.phase {
            Phase::Uploading(upload) => upload.offer(fetch),
            _ => self.unwanted.push(fetch.tag),
        }
    }

    /// Whether [`advance`](Self::advance) might do something without more input.
    pub fn has_work(&self) -> bool {
        !matches!(self.phase, Phase::Reading)
            || !self.input.bytes().is_empty()
            || self.input.is_last
            || self.pipeline.broken_reply.is_some()
    }

    pub fn awaits_an_upload(&self) -> bool {
        matches!(&self.phase, Phase::Uploading(upload) if upload.holds_memory())
    }

    /// Whether memory is held until the client, or the drive of an earlier command, does its part.
    pub fn is_waiting(&self) -> bool {
        let is_reading_a_large_command =
            matches!(self.phase, Phase::Reading) && self.parser.arguments.footprint() > SMALL_COMMAND;
        !self.output.is_empty()
            || self.awaits_an_upload()
            || self.pipeline.holds_memory()
            || is_reading_a_large_command
    }

    /// What it has on the heap.
    pub fn memory(&self) -> usize {
        self.input.memory() + self.parser.memory() + self.pipeline.memory() + self.output.memory()
    }

    /// Frees what it can, at the cost of refusing a command that has not all come yet.
    pub fn shed_memory(&mut self) {
        if matches!(self.phase, Phase::Reading | Phase::Ending) && self.parser.memory() > SMALL_COMMAND {
            self.parser.drop_command();
        }
        self.input.shrink();
        self.output.shrink();
    }

    /// The buffers that it holds.
    pub fn slices(&mut self) -> impl Iterator<Item = &mut Slice> {
        let upload = if let Phase::Uploading(upload) = &mut self.phase { Some(upload) } else { None };
        self.output.slices().chain(self.pipeline.slices()).chain(upload.into_iter().flat_map(Upload::slices))
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.phase, Phase::Ending) && self.pipeline.is_empty() && self.output.is_empty()
    }

    /// Gives up all that is in flight. What is in the output already may still leave.
    pub fn end(&mut self, sink: &mut dyn Sink) {
        if let Phase::Uploading(mut upload) = std::mem::replace(&mut self.phase, Phase::Ending) {
            upload.cancel(sink);
        }
        self.unwanted.drain(..).for_each(|tag| sink.fetched(tag, None));
        self.pipeline = Pipeline::new();
        self.client_id.take().into_iter().for_each(|client_id| sink.closed(client_id));
    }
}

fn disconnect_for(Violation(rule): Violation) -> Plan {
    Plan::Disconnect(Refusal(format!("ERR Protocol error: {rule}")))
}

fn check_size(arguments: &Arguments) -> Result<(), Refusal> {
    match arguments.excess {
        Some(Excess::OverLimit) => Err(Refusal(format!(
            "ERR a command has at most {} besides the value of a SET; split it",
            Size::of(MAX_COMMAND)
        ))),
        Some(Excess::OverBudget) => Err(Refusal::new(
            "OOM the node's memory budget has no room for so large a command now; split it, or try again",
        )),
        None => Ok(()),
    }
}

fn check_outside(is_in_transaction: bool) -> Result<(), Refusal> {
    let text = "ERR transactions are not supported, so nothing is written until EXEC or DISCARD; use a plain pipeline";
    if is_in_transaction { Err(Refusal::new(text)) } else { Ok(()) }
}
