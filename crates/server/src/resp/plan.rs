//! What a command asks for, once its options are understood and its keys are known to belong here.

use std::ops::Range;
use std::time::Duration;

use super::arguments::Arguments;
use super::catalogue::{Local, Spec, Verb};
use super::cluster::View;
use super::expiry::{expire_options, set_options};
use super::parser::integer;
use super::pipeline::{Filter, Role, refusal_for};
use super::{RedisSettings, Refusal, Span, is};
use crate::Sink;
use nvmerail_proto::limits::MAX_KEY;
use nvmerail_proto::slots::Slot;
use nvmerail_proto::wire::{Condition, Expiry, ExpiryCondition, Op, Request, Retention, Status};

const USUAL_PAGE: u64 = 10;

pub enum Plan {
    Refuse(Refusal),
    /// Refuse, and close the connection.
    Disconnect(Refusal),
    Say(&'static str),
    Local(Local),
    OnKeys(OnKeys),
    /// A write whose value of this size is still in the stream.
    Upload(usize),
    /// GETDEL holds the value in a snapshot, and deletes that version. It begins again if that has been replaced.
    Take,
    Taking,
    /// One request that is about the whole shard.
    OnShard(Op, Role),
    Scan {
        cursor: u64,
        count: u64,
        filter: Filter,
    },
    Keys(Filter),
    Exec,
}

/// The same request for each of a command's keys.
pub struct OnKeys {
    pub spec: &'static Spec,
    pub request: Request<'static>,
    /// The places of those that are left.
    pub keys: Range<usize>,
    pub has_begun: bool,
    pub is_in_snapshot: bool,
}

impl OnKeys {
    pub fn needs_a_snapshot(&self) -> bool {
        self.keys.len() > 1 && !self.spec.writes() && !self.is_in_snapshot
    }

    pub fn requests<'a>(&self, arguments: &'a Arguments) -> impl Iterator<Item = Request<'a>> + use<'a> {
        let request = self.request;
        self.keys.clone().map(move |place| Request { key: &arguments[place], ..request })
    }

    /// That of the next key.
    pub fn role(&self) -> Role {
        match self.spec.verb {
            Verb::Get | Verb::Getdel => Role::Value,
            Verb::Mget => Role::Element((!self.has_begun).then_some(self.keys.len())),
            Verb::Getrange => Role::Range(Span::of(&self.request)),
            Verb::Set | Verb::Setex(_) => Role::Stored,
            Verb::Type => Role::Type,
            Verb::Strlen => Role::Length,
            Verb::Memory => Role::Footprint,
            Verb::Ttl(unit) => Role::Ttl(unit),
            _ => Role::Counted { is_last: self.keys.len() == 1 },
        }
    }

    pub fn new(spec: &'static Spec, request: Request<'static>, arguments: &Arguments) -> Self {
        Self { spec, request, keys: spec.keys(arguments.count()), has_begun: false, is_in_snapshot: false }
    }
}

impl Plan {
    /// `spec` is none of those that begin or end a transaction.
    pub fn of(
        spec: &'static Spec,
        arguments: &Arguments,
        settings: &RedisSettings,
        now: impl Fn() -> Duration,
    ) -> Result<Self, Refusal> {
        let plain = |op| Request { op, ..Request::default() };
        let put = |condition, retention| Request { condition, retention, ..plain(Op::Put) };
        let request = match spec.verb {
            Verb::Local(local) => return Ok(Self::Local(local)),
            Verb::Getdel => return Ok(Self::Take),
            Verb::Scan => return scan(arguments),
            Verb::Keys => {
                return Ok(Self::Keys(Filter { pattern: pattern(&arguments[1])?, wants_strings: true }));
            }
            Verb::Dbsize => return Ok(Self::OnShard(Op::Count, Role::Length)),
            Verb::Flush => return flush(arguments, settings),
            Verb::Multi | Verb::Exec | Verb::Discard => unreachable!("the session acts on them"),
            Verb::Get | Verb::Mget => Span::ALL.request(),
            Verb::Getrange => {
                Span { first: integer(&arguments[2])?, last: integer(&arguments[3])? }.request()
            }
            Verb::Exists | Verb::Strlen | Verb::Type | Verb::Ttl(_) => plain(Op::Stat),
            Verb::Touch => plain(Op::Touch),
            Verb::Memory => check_memory_usage(arguments).map(|()| plain(Op::Footprint))?,
            Verb::Set if arguments.count() == 3 => plain(Op::Put),
            Verb::Set => {
                set_options(arguments, now()).map(|(condition, retention)| put(condition, retention))?
            }
            Verb::Setnx => put(Condition::IfAbsent, Retention::default()),
            Verb::Setex(unit) => {
                put(Condition::Always, Retention::of(unit.of_a_write(&arguments[2], spec.name, now())?))
            }
            Verb::Delete => plain(Op::Delete),
            Verb::Expire(unit) => {
                Request { retention: expire_options(unit, spec.name, arguments, now())?, ..plain(Op::Expire) }
            }
            Verb::Persist => {
                let only = ExpiryCondition(ExpiryCondition::IF_SOME);
                Request { retention: Retention { only, ..Retention::of(Expiry::Never) }, ..plain(Op::Expire) }
            }
        };
        Ok(Self::OnKeys(OnKeys::new(spec, request, arguments)))
    }
}

/// Fails unless this shard serves the keys. Several are checked ahead, so that a command on them
/// does not fail halfway for a reason that was plain at its start.
pub fn route<'a>(
    mut keys: impl ExactSizeIterator<Item = &'a [u8]> + Clone,
    view: &View<'_>,
    sink: &dyn Sink,
) -> Result<(), Refusal> {
    let (assignment, first) = (&view.host.assignment, keys.clone().next().unwrap_or_default());
    if keys.clone().skip(1).any(|key| Slot::of(key) != Slot::of(first))
        && assignment.map.members().count() > 1
    {
        return Err(Refusal::new("CROSSSLOT Keys in request don't hash to the same slot"));
    }
    if keys.len() == 1 && assignment.map.shard_of(first) == assignment.number {
        return Ok(());
    }
    keys.try_for_each(|key| sink.check_key(key)).map_err(|failure| match failure.status {
        Status::Moved => view.redirect(Slot::of(first)),
        _ => refusal_for(&failure),
    })
}

fn check_memory_usage(arguments: &Arguments) -> Result<(), Refusal> {
    match arguments.count() {
        _ if !is(&arguments[1], "usage") => Err(Refusal::subcommand("MEMORY", &arguments[1])),
        2 => Err(Refusal::arity("memory|usage")),
        3 => Ok(()),
        // Nothing is sampled.
        5 if is(&arguments[3], "samples") && integer(&arguments[4])? >= 0 => Ok(()),
        _ => Err(Refusal::syntax()),
    }
}

fn flush(arguments: &Arguments, settings: &RedisSettings) -> Result<Plan, Refusal> {
    if arguments.count() > 2 || arguments.from(1).any(|mode| !is(mode, "sync") && !is(mode, "async")) {
        return Err(Refusal::syntax());
    }
    settings.allows_flush.then_some(Plan::OnShard(Op::Flush, Role::Stored)).ok_or_else(|| {
        Refusal::new("ERR this would delete every key, and is off; set `redis.allow_flush = true` in the node's config")
    })
}

fn pattern(word: &[u8]) -> Result<Box<[u8]>, Refusal> {
    let too_long = || Refusal(format!("ERR a pattern has at most {MAX_KEY} bytes; shorten it"));
    (word.len() <= MAX_KEY).then(|| word.into()).ok_or_else(too_long)
}

fn scan(arguments: &Arguments) -> Result<Plan, Refusal> {
    let cursor = str::from_utf8(&arguments[1]).ok().and_then(|text| text.parse::<u64>().ok());
    let cursor = cursor.filter(|&cursor| cursor < 1 << f64::MANTISSA_DIGITS);
    let cursor = cursor.ok_or(Refusal::new("ERR invalid cursor"))?;
    let (mut options, mut count, mut filter) =
        (arguments.from(2), USUAL_PAGE, Filter { pattern: b"*"[..].into(), wants_strings: true });
    while let Some(option) = options.next() {
        match options.next() {
            Some(number) if is(option, "count") => {
                count = integer(number)?
                    .try_into()
                    .ok()
                    .filter(|&count| count > 0)
                    .ok_or_else(Refusal::syntax)?;
            }
            Some(word) if is(option, "match") => filter.pattern = pattern(word)?,
            Some(kind) if is(option, "type") => filter.wants_strings = is(kind, "string"),
            _ => return Err(Refusal::syntax()),
        }
    }
    Ok(Plan::Scan { cursor, count, filter })
}
