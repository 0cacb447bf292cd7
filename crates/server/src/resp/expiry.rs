//! The times in commands and their replies, and the options that go with them.

use std::time::{Duration, SystemTime};

use super::arguments::Arguments;
use super::parser::integer;
use super::{Refusal, is, quote};
use nvmerail_proto::limits::narrow;
use nvmerail_proto::wire::{Condition, Expiry, ExpiryCondition, Lifetime, Retention};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unit {
    milliseconds: i64,
    /// Whether it counts from 1970, and not from now.
    is_absolute: bool,
}

impl Unit {
    pub const SECONDS: Self = Self { milliseconds: 1000, is_absolute: false };
    pub const MILLISECONDS: Self = Self { milliseconds: 1, is_absolute: false };
    pub const UNIX_SECONDS: Self = Self { milliseconds: 1000, is_absolute: true };
    pub const UNIX_MILLISECONDS: Self = Self { milliseconds: 1, is_absolute: true };

    /// `word` must be a number of at least `least`. One below 0 means the same as 0.
    fn expiry(self, word: &[u8], least: i64, command: &str, now: Duration) -> Result<Expiry, Refusal> {
        let start = if self.is_absolute { 0 } else { narrow(now.as_millis()) };
        let time = Some(integer(word)?).filter(|&number| number >= least);
        let time = time.and_then(|number| number.checked_mul(self.milliseconds));
        let time = time.filter(|time| time.checked_add(start).is_some());
        let time = time.ok_or_else(|| Refusal(format!("ERR invalid expire time in '{command}' command")))?;
        let time = Duration::from_millis(narrow(time.max(0)));
        Ok(if self.is_absolute { Expiry::At(SystemTime::UNIX_EPOCH + time) } else { Expiry::After(time) })
    }

    /// The time of a command that stores a value.
    pub fn of_a_write(self, word: &[u8], command: &str, now: Duration) -> Result<Expiry, Refusal> {
        self.expiry(word, 1, command, now)
    }

    /// The reply to a TTL of a key that has a value.
    pub fn tell(self, lifetime: Lifetime) -> i64 {
        let since_1970 =
            lifetime.expires_at().and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
        let (time, unit) = (
            if self.is_absolute { since_1970 } else { lifetime.ttl() },
            narrow::<u128, _>(self.milliseconds),
        );
        time.map_or(-1, |time| narrow((time.as_millis() + unit / 2) / unit))
    }
}

pub fn set_options(arguments: &Arguments, now: Duration) -> Result<(Condition, Retention), Refusal> {
    const UNITS: [(&str, Unit); 4] = [
        ("ex", Unit::SECONDS),
        ("px", Unit::MILLISECONDS),
        ("exat", Unit::UNIX_SECONDS),
        ("pxat", Unit::UNIX_MILLISECONDS),
    ];
    let (mut options, mut condition, mut retention) =
        (arguments.from(3), Condition::Always, Retention::default());
    let mut time: Option<(Unit, &[u8])> = None;
    while let Some(option) = options.next() {
        match UNITS.iter().find(|(name, _)| is(option, name)) {
            Some(&(_, unit))
                if retention.expiry == Expiry::Never && time.is_none_or(|(earlier, _)| earlier == unit) =>
            {
                time = Some((unit, options.next().ok_or_else(Refusal::syntax)?));
            }
            _ if is(option, "keepttl") && time.is_none() => retention.expiry = Expiry::Keep,
            _ if is(option, "nx") && condition != Condition::IfPresent => condition = Condition::IfAbsent,
            _ if is(option, "xx") && condition != Condition::IfAbsent => condition = Condition::IfPresent,
            _ if is(option, "pin") => retention.is_pinned = true,
            _ if is(option, "get") => {
                return Err(Refusal::new(
                    "ERR SET with GET is not supported, and no value was stored; send GET by itself",
                ));
            }
            _ => return Err(Refusal::syntax()),
        }
    }
    if let Some((unit, word)) = time {
        retention.expiry = unit.of_a_write(word, "set", now)?;
    }
    Ok((condition, retention))
}

pub fn expire_options(
    unit: Unit,
    command: &str,
    arguments: &Arguments,
    now: Duration,
) -> Result<Retention, Refusal> {
    const BOTH_WAYS: u8 = ExpiryCondition::IF_LATER | ExpiryCondition::IF_EARLIER;
    let flags = arguments.from(3).try_fold(0, |flags, option| match &option.to_ascii_lowercase()[..] {
        b"nx" => Ok(flags | ExpiryCondition::IF_NONE),
        b"xx" => Ok(flags | ExpiryCondition::IF_SOME),
        b"gt" => Ok(flags | ExpiryCondition::IF_LATER),
        b"lt" => Ok(flags | ExpiryCondition::IF_EARLIER),
        _ => Err(Refusal(format!("ERR Unsupported option {}", quote(option)))),
    })?;
    if flags & ExpiryCondition::IF_NONE != 0 && flags != ExpiryCondition::IF_NONE {
        return Err(Refusal::new("ERR NX and XX, GT or LT options at the same time are not compatible"));
    } else if flags & BOTH_WAYS == BOTH_WAYS {
        return Err(Refusal::new("ERR GT and LT options at the same time are not compatible"));
    }
    let expiry = unit.expiry(&arguments[2], i64::MIN, command, now)?;
    Ok(Retention { only: ExpiryCondition(flags), ..Retention::of(expiry) })
}
