//! One client's commands, from their bytes to those of their replies. It does no I/O.

mod execution;

use super::arguments::{Arguments, Excess, SMALL_COMMAND, Violation};
use super::catalogue::{self, Local, Verb};
use super::client::Client;
use super::cluster::View;
use super::input::Input;
use super::output::Output;
use super::parser::{MAX_COMMAND, Parsed, Parser};
use super::pipeline::Pipeline;
use super::plan::{self, OnKeys, Plan};
use super::transaction::Transaction;
use super::upload::Upload;
use super::{Host, Refusal, is};
use crate::{ClientId, ConnectionId, Fetch, Sink};
use nvmerail_proto::limits::narrow;
use nvmerail_proto::slots::Slot;
use nvmerail_proto::text::Size;
use nvmerail_proto::wire::{Reply, Request, Status};
use nvmerail_sys::memory::Slice;

/// So that one client's pipeline cannot hold up the loop.
const STEPS_PER_TURN: usize = 512;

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
    /// From a MULTI until its EXEC, and from then until its last command has been taken.
    queued: Option<Transaction>,
    running: Option<Transaction>,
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
            queued: None,
            running: None,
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
                && self.client.is_authenticated()
                && !matches!(self.phase, Phase::Ending)
            {
                self.client_id = Some(sink.opened(self.id, Some(self.client.info.clone())));
            }
            let has_moved;
            (self.phase, has_moved) = match std::mem::replace(&mut self.phase, Phase::Ending) {
                Phase::Reading if self.output.backlog() >= backlog => (Phase::Reading, false),
                Phase::Reading => self.read_command(host, sink),
                Phase::Holding(plan) if self.output.backlog() >= backlog || !self.is_ready_for(&plan) => {
                    (Phase::Holding(plan), false)
                }
                Phase::Holding(plan) => (self.execute(plan, host, sink), true),
                Phase::Uploading(upload) => self.upload(upload, host, sink),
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
        let parsed = self.parser.parse(&mut rest, self.client.is_authenticated());
        self.input.consume(self.input.bytes().len() - rest.len());
        parsed
    }

    fn read_command(&mut self, host: &Host, sink: &mut dyn Sink) -> (Phase, bool) {
        if let Some((arguments, plan)) = self.running.as_mut().and_then(Transaction::next_command) {
            self.parser.arguments = arguments;
            return (Phase::Holding(plan), true);
        }
        self.running = None;
        match self.parse() {
            Ok(Parsed::Incomplete) if self.input.is_last => (Phase::Ending, true),
            Ok(Parsed::Incomplete) => (Phase::Reading, false),
            parsed => (Phase::Holding(self.plan(parsed, host, sink)), true),
        }
    }

    /// For a command that has been parsed up to its end, or up to its large value.
    fn plan(&mut self, parsed: Result<Parsed, Violation>, host: &Host, sink: &mut dyn Sink) -> Plan {
        sink.note_command();
        match parsed {
            Ok(Parsed::Value(len)) => Plan::Upload(len),
            Ok(_) => self.plan_command(host, sink).unwrap_or_else(|refusal| self.refuse(refusal)),
            Err(violation) => disconnect_for(violation),
        }
    }

    /// Within a transaction, its EXEC will fail too.
    fn refuse(&mut self, refusal: Refusal) -> Plan {
        self.queued.iter_mut().for_each(|queued| *queued = Transaction::aborted());
        Plan::Refuse(refusal)
    }

    fn plan_command(&mut self, host: &Host, sink: &dyn Sink) -> Result<Plan, Refusal> {
        let arguments = &self.parser.arguments;
        check_size(arguments)?;
        // A web page can make a browser post commands to a port of the browser's own machine.
        if is(&arguments[0], "post") || is(&arguments[0], "host:") {
            return Ok(disconnect_for(Violation(
                "this port speaks the Redis protocol, not HTTP; check the address",
            )));
        }
        let spec = catalogue::recognise(arguments)?;
        if !spec.is_allowed_before_auth() {
            self.client.check_access(spec.writes())?;
        }
        let plan = match (spec.verb, &self.queued) {
            (Verb::Multi, Some(_)) => {
                return Ok(Plan::Refuse(Refusal::new("ERR MULTI calls can not be nested")));
            }
            (Verb::Exec, Some(_)) => return Ok(Plan::Exec),
            (Verb::Exec, None) => return Err(Refusal::new("ERR EXEC without MULTI")),
            (Verb::Discard, None) => return Err(Refusal::new("ERR DISCARD without MULTI")),
            (Verb::Multi | Verb::Discard, _) => {
                self.queued = (spec.verb == Verb::Multi).then(Transaction::default);
                return Ok(Plan::Say("OK"));
            }
            _ => Plan::of(spec, arguments, &host.settings, || sink.time()).unwrap_or_else(Plan::Refuse),
        };
        if let Plan::OnKeys(_) | Plan::Take = plan {
            let keys = spec.keys(arguments.count());
            plan::route(
                arguments.from(keys.start).take(keys.len()),
                &View { host, local: self.client.local },
                sink,
            )?;
        }
        self.queue_or_run(plan)
    }

    fn queue_or_run(&mut self, plan: Plan) -> Result<Plan, Refusal> {
        let runs_at_once = match plan {
            Plan::Local(Local::Quit) => true,
            // Without a current password, it could never leave its transaction.
            Plan::Local(Local::Auth | Local::Hello) => self.client.check_access(false).is_err(),
            _ => false,
        };
        match &mut self.queued {
            Some(queued) if !runs_at_once => {
                queued.add(std::mem::take(&mut self.parser.arguments), plan).map(|()| Plan::Say("QUEUED"))
            }
            _ => Ok(plan),
        }
    }

    fn upload(&mut self, mut upload: Upload, host: &Host, sink: &mut dyn Sink) -> (Phase, bool) {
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
        let has_request = upload.refusal.is_none();
        let next = match (parsed, upload.queued) {
            (Ok(Parsed::Incomplete), _) if self.input.is_last => Phase::Ending,
            (Ok(Parsed::Incomplete), _) => return (Phase::Uploading(upload), false),
            // Only an EXEC that follows at once runs it, since a write must be alone in its transaction.
            (parsed, Some(options)) => match self.plan(parsed, host, sink) {
                Plan::Exec => {
                    self.queued = None;
                    self.output.array(1);
                    return self.finish_upload(upload, &options, sink);
                }
                plan @ (Plan::Say("OK")
                | Plan::Refuse(_)
                | Plan::Disconnect(_)
                | Plan::Local(_)
                | Plan::Upload(_)) => {
                    self.queued.iter_mut().for_each(|queued| *queued = Transaction::aborted());
                    Phase::Holding(plan)
                }
                _ => Phase::Holding(self.refuse(super::transaction::not_atomic())),
            },
            (Ok(_), None) => Phase::Holding(match self.plan_rest_of(&mut upload, host, sink) {
                Ok(Plan::OnKeys(OnKeys { request, .. })) if self.queued.is_some() => {
                    upload.queued = Some(request);
                    self.output.simple("QUEUED");
                    return (Phase::Uploading(upload), true);
                }
                Ok(Plan::OnKeys(OnKeys { request, .. })) => {
                    return self.finish_upload(upload, &request, sink);
                }
                planned => planned
                    .and_then(|plan| self.queue_or_run(plan))
                    .unwrap_or_else(|refusal| self.refuse(refusal)),
            }),
            (Err(violation), None) => Phase::Holding(disconnect_for(violation)),
        };
        if has_request {
            upload.cancel(sink);
            self.pipeline.mute_last();
            self.release_last();
        }
        (next, true)
    }

    /// Once the options behind its value have come.
    fn plan_rest_of(&self, upload: &mut Upload, host: &Host, sink: &dyn Sink) -> Result<Plan, Refusal> {
        let arguments = &self.parser.arguments;
        let spec = check_size(arguments).and_then(|()| catalogue::recognise(arguments))?;
        match Plan::of(spec, arguments, &host.settings, || sink.time()) {
            Ok(plan) => upload.refusal.take().map_or(Ok(plan), Err),
            Err(refusal) => Ok(Plan::Refuse(refusal)),
        }
    }

    fn finish_upload(&mut self, upload: Upload, options: &Request<'_>, sink: &mut dyn Sink) -> (Phase, bool) {
        upload.finish(options, sink);
        self.release_last();
        (Phase::Reading, true)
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
            || self.running.is_some()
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
        let transactions: usize = self.queued.iter().chain(&self.running).map(Transaction::memory).sum();
        self.input.memory()
            + self.parser.memory()
            + self.pipeline.memory()
            + self.output.memory()
            + transactions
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
