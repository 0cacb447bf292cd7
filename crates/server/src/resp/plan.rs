//! What a command asks for, once its options are understood and its keys are known to belong here.

use std::ops::Range;

use super::arguments::Arguments;
use super::catalogue::{Local, Spec, Verb, no_expiry};
use super::cluster::View;
use super::parser::integer;
use super::pipeline::{Filter, refusal_for};
use super::{Refusal, Span, is};
use crate::Sink;
use nvmerail_proto::limits::MAX_KEY;
use nvmerail_proto::slots::Slot;
use nvmerail_proto::wire::{Condition, Status};

const USUAL_PAGE: u64 = 10;

pub enum Plan {
    Refuse(Refusal),
    /// Refuse, and close the connection.
    Disconnect(Refusal),
    Local(Local),
    /// One request for each of the arguments that are still in `keys`.
    EachKey {
        verb: Verb,
        keys: Range<usize>,
    },
    Range(Span),
    Set(Condition),
    /// A SET whose value of this size is still in the stream.
    Upload(usize),
    Scan {
        cursor: u64,
        count: u64,
        filter: Filter,
    },
}

impl Plan {
    pub fn of(spec: &Spec, arguments: &Arguments, view: &View<'_>, sink: &dyn Sink) -> Result<Self, Refusal> {
        let keys = spec.keys(arguments.count());
        let plan = match spec.verb {
            Verb::Local(local) => return Ok(Self::Local(local)),
            Verb::Scan => return scan(arguments),
            Verb::Set => Self::Set(condition(arguments)?),
            Verb::Getrange => {
                Self::Range(Span { first: integer(&arguments[2])?, last: integer(&arguments[3])? })
            }
            verb => Self::EachKey { verb, keys: keys.clone() },
        };
        route(arguments.from(1).take(keys.len()), view, sink).map(|()| plan)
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

/// From the options of a SET.
pub fn condition(arguments: &Arguments) -> Result<Condition, Refusal> {
    arguments.from(3).try_fold(Condition::Always, |so_far, option| {
        let wanted = match option {
            _ if is(option, "nx") => Condition::IfAbsent,
            _ if is(option, "xx") => Condition::IfPresent,
            _ if ["ex", "px", "exat", "pxat", "keepttl"].iter().any(|name| is(option, name)) => {
                return Err(no_expiry());
            }
            _ if is(option, "get") => {
                return Err(Refusal::new(
                    "ERR SET with GET is not supported, and no value was stored; send GET by itself",
                ));
            }
            _ => return Err(Refusal::syntax()),
        };
        [Condition::Always, wanted].contains(&so_far).then_some(wanted).ok_or_else(Refusal::syntax)
    })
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
            Some(pattern) if is(option, "match") && pattern.len() > MAX_KEY => {
                return Err(Refusal(format!("ERR a pattern has at most {MAX_KEY} bytes; shorten it")));
            }
            Some(pattern) if is(option, "match") => filter.pattern = pattern.into(),
            Some(kind) if is(option, "type") => filter.wants_strings = is(kind, "string"),
            _ => return Err(Refusal::syntax()),
        }
    }
    Ok(Plan::Scan { cursor, count, filter })
}
