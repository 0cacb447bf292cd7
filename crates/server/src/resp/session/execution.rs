//! Carrying a plan out: when it may begin, and the requests that it makes.

use super::super::catalogue::{self, Local};
use super::super::cluster::View;
use super::super::pipeline::{Filter, Role, refusal_for};
use super::super::plan::{self, OnKeys, Plan};
use super::super::transaction::not_atomic;
use super::super::upload::Upload;
use super::super::{Host, Refusal, Span, glob, local};
use super::{Phase, RespSession};
use crate::{ClientId, Findings, Sink, Snapshot};
use nvmerail_proto::limits::BLOCK;
use nvmerail_proto::text::Size;
use nvmerail_proto::wire::{Condition, Failure, Op, Request, Status};

const MOST_WRONG_PASSWORDS: u8 = 5;
const PAGE_BYTES: usize = BLOCK;
/// KEYS has to gather them all before it can say how many there are.
const MOST_GATHERED_BYTES: usize = 32 << 20;

fn page_request(filter: &Filter, cursor: u64, count: u64) -> Request<'_> {
    let key = glob::literal_prefix(&filter.pattern);
    Request { op: Op::List, key, offset: cursor, length: count, capacity: PAGE_BYTES, ..Request::default() }
}

impl RespSession {
    pub(super) fn is_ready_for(&self, plan: &Plan) -> bool {
        match plan {
            Plan::OnKeys(own) if own.needs_a_snapshot() => self.pipeline.admits_a_snapshot(),
            Plan::OnKeys(own) => self.pipeline.admits(&self.parser.arguments[own.keys.start]),
            Plan::Upload(_) if self.queued.is_none() => self.pipeline.admits(&self.parser.arguments[1]),
            // These write their replies at once, look at every key, or go by what their last step has found.
            _ => self.pipeline.is_empty(),
        }
    }

    pub(super) fn execute(&mut self, plan: Plan, host: &Host, sink: &mut dyn Sink) -> Phase {
        let step = self.pipeline.step_result.take().transpose();
        let next = step.map_err(|failure| refusal_for(&failure)).and_then(|step| match plan {
            Plan::Refuse(refusal) => {
                self.output.error(&refusal);
                Ok(Phase::Reading)
            }
            Plan::Disconnect(refusal) => {
                self.output.error(&refusal);
                self.close_cause = Some(refusal.0);
                Ok(Phase::Ending)
            }
            Plan::Say(word) => {
                self.output.simple(word);
                Ok(Phase::Reading)
            }
            Plan::Local(local) => Ok(self.answer(local, host, sink)),
            Plan::OnKeys(own) if own.needs_a_snapshot() => {
                let snapshot = sink.take_snapshot(
                    self.id_at_worker(),
                    own.keys.len(),
                    &mut own.requests(&self.parser.arguments),
                );
                let findings = self.await_snapshot(snapshot, sink)?;
                let is_in_snapshot = findings.is_some();
                // Once the reply has begun, a failure could only close the connection.
                if let Some(failure) = findings.and_then(|findings| findings.failure) {
                    return Err(refusal_for(&failure));
                }
                Ok(Phase::Holding(Plan::OnKeys(OnKeys { is_in_snapshot, ..own })))
            }
            Plan::OnKeys(own) => Ok(self.ask_for_next_key(own, host, sink)),
            Plan::Upload(len) => Ok(self.begin_upload(len, host, sink)),
            Plan::Taking if step.is_some_and(|(status, _)| status == Status::Ok) => Ok(self.send_taken(sink)),
            Plan::Take | Plan::Taking => self.take(sink),
            Plan::OnShard(op, role) => {
                self.ask(role, &Request { op, ..Request::default() }, sink);
                Ok(Phase::Reading)
            }
            Plan::Scan { cursor, count, filter } => {
                self.ask(Role::Page(filter.clone()), &page_request(&filter, cursor, count), sink);
                Ok(Phase::Reading)
            }
            Plan::Keys(filter) => self.gather_keys(filter, step.map(|(_, cursor)| cursor), sink),
            Plan::Exec => self.exec(sink),
        });
        next.unwrap_or_else(|refusal| {
            sink.drop_snapshot(self.id_at_worker());
            (self.queued, self.pipeline.gathered_keys) = Default::default();
            Phase::Holding(Plan::Refuse(refusal))
        })
    }

    fn id_at_worker(&self) -> ClientId {
        self.client_id.expect("only a trusted client gets this far")
    }

    fn ask(&mut self, role: Role, request: &Request<'_>, sink: &mut dyn Sink) {
        let id = self.pipeline.push(role, request);
        sink.request(self.id_at_worker(), &Request { id, ..*request }, &[]);
    }

    /// Comes before each command that writes.
    fn fence(&self, host: &Host, sink: &mut dyn Sink) {
        if host.settings.orders_writes {
            sink.fence(self.id_at_worker());
        }
    }

    fn ask_for_next_key(&mut self, own: OnKeys, host: &Host, sink: &mut dyn Sink) -> Phase {
        let (arguments, client) = (&self.parser.arguments, self.id_at_worker());
        let mut request = Request { key: &arguments[own.keys.start], ..own.request };
        // A large value has not come yet.
        let value = own.spec.value_place().and_then(|place| arguments.from(place).next());
        request.length = value.map_or(request.length, |value| value.len() as u64);
        request.id = self.pipeline.push(own.role(), &request);
        if request.op.is_write() && !own.has_begun {
            self.fence(host, sink);
        }
        match own.is_in_snapshot {
            true => sink.next_of_snapshot(client, &request),
            false => sink.request(client, &request, value.unwrap_or_default()),
        }
        let keys = own.keys.start + 1..own.keys.end;
        if keys.is_empty() {
            Phase::Reading
        } else {
            Phase::Holding(Plan::OnKeys(OnKeys { keys, has_begun: true, ..own }))
        }
    }

    fn begin_upload(&mut self, len: usize, host: &Host, sink: &mut dyn Sink) -> Phase {
        let (arguments, view) = (&self.parser.arguments, View { host, local: self.client.local });
        let is_alone = self.queued.as_ref().is_none_or(|queued| queued.len() == 0 && !queued.is_aborted());
        let allowed =
            self.client.check_access(true).and_then(|()| is_alone.then_some(()).ok_or_else(not_atomic));
        let refusal = allowed.and_then(|()| plan::route(arguments.from(1).take(1), &view, sink)).err();
        if refusal.is_none() {
            let spec = catalogue::find(&arguments[0]).expect("the parser has found it");
            let request = Request { op: Op::Put, length: len as u64, ..Request::default() };
            self.ask_for_next_key(OnKeys::new(spec, request, arguments), host, sink);
            self.pipeline.holds_last = true;
        }
        Phase::Uploading(Upload::new(len, refusal))
    }

    /// `None` if it is to be tried again, once the steps that this has begun have ended.
    fn await_snapshot(
        &mut self,
        snapshot: Result<Snapshot, Failure>,
        sink: &mut dyn Sink,
    ) -> Result<Option<Findings>, Refusal> {
        match snapshot.map_err(|failure| refusal_for(&failure))? {
            Snapshot::Taken(findings) => return Ok(Some(findings)),
            Snapshot::Blocked(keys) => {
                for key in keys.iter().take(self.pipeline.room()) {
                    self.ask(Role::Step(None), &Request { op: Op::Stat, key, ..Request::default() }, sink);
                }
            }
        }
        Ok(None)
    }

    fn take(&mut self, sink: &mut dyn Sink) -> Result<Phase, Refusal> {
        let (key, client) = (&self.parser.arguments[1].to_vec(), self.id_at_worker());
        sink.drop_snapshot(client);
        let snapshot =
            sink.take_snapshot(client, 1, &mut [Request { key, ..Span::ALL.request() }].into_iter());
        Ok(match self.await_snapshot(snapshot, sink)?.map(|findings| findings.first) {
            None => Phase::Holding(Plan::Take),
            Some(None) => self.send_taken(sink),
            Some(Some(version)) => {
                let condition = Condition::IfVersion(version);
                self.ask(
                    Role::Step(None),
                    &Request { op: Op::Delete, key, condition, ..Request::default() },
                    sink,
                );
                Phase::Holding(Plan::Taking)
            }
        })
    }

    fn send_taken(&mut self, sink: &mut dyn Sink) -> Phase {
        let request = Request { key: &self.parser.arguments[1], ..Span::ALL.request() };
        let id = self.pipeline.push(Role::Value, &request);
        sink.next_of_snapshot(self.id_at_worker(), &Request { id, ..request });
        Phase::Reading
    }

    /// `cursor` is what the last page has returned.
    fn gather_keys(
        &mut self,
        filter: Filter,
        cursor: Option<u64>,
        sink: &mut dyn Sink,
    ) -> Result<Phase, Refusal> {
        if self.pipeline.gathered_keys.footprint() > MOST_GATHERED_BYTES {
            return Err(Refusal(format!(
                "ERR KEYS returns at most {} of keys; use SCAN",
                Size::of(MOST_GATHERED_BYTES)
            )));
        } else if cursor != Some(0) {
            self.ask(
                Role::Step(Some(filter.clone())),
                &page_request(&filter, cursor.unwrap_or(0), u64::MAX),
                sink,
            );
            return Ok(Phase::Holding(Plan::Keys(filter)));
        }
        let keys = std::mem::take(&mut self.pipeline.gathered_keys);
        self.output.array(keys.count());
        keys.from(0).for_each(|key| _ = self.output.bulk(key));
        Ok(Phase::Reading)
    }

    fn exec(&mut self, sink: &mut dyn Sink) -> Result<Phase, Refusal> {
        let Some(queued) = self.queued.as_ref().filter(|queued| !queued.is_aborted()) else {
            return Err(Refusal::new("EXECABORT Transaction discarded because of previous errors."));
        };
        let (len, snapshot) = (
            queued.len(),
            sink.take_snapshot(self.id_at_worker(), queued.reads().count(), &mut queued.reads()),
        );
        if self.await_snapshot(snapshot, sink)?.is_none() {
            return Ok(Phase::Holding(Plan::Exec));
        }
        self.output.array(len);
        self.running = self.queued.take();
        Ok(Phase::Reading)
    }

    fn answer(&mut self, local: Local, host: &Host, sink: &dyn Sink) -> Phase {
        let Self { parser, output, client, .. } = self;
        if let Err(refusal) = local::answer(local, &parser.arguments, client, host, sink, output) {
            output.error(&refusal);
        }
        if client.wrong_passwords == MOST_WRONG_PASSWORDS {
            self.close_cause =
                Some("it sent wrong passwords; give it one from `redis.password_file`".to_owned());
            return Phase::Ending;
        }
        if local == Local::Quit { Phase::Ending } else { Phase::Reading }
    }
}
