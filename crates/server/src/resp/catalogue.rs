//! The commands that there are, and COMMAND, from which cluster clients learn where each has its keys.

use std::ops::Range;

use super::arguments::Arguments;
use super::expiry::Unit;
use super::output::Output;
use super::{Refusal, is, quote};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Get,
    Getdel,
    Set,
    Setnx,
    Setex(Unit),
    Delete,
    Exists,
    Touch,
    Mget,
    Strlen,
    Getrange,
    Type,
    Memory,
    Expire(Unit),
    Persist,
    Ttl(Unit),
    Scan,
    Keys,
    Dbsize,
    Flush,
    Multi,
    Exec,
    Discard,
    Local(Local),
}

/// Those that no drive has a part in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Local {
    Ping,
    Echo,
    Time,
    Slowlog,
    Auth,
    Hello,
    Select,
    Info,
    Quit,
    Client,
    Command,
    Config,
    Cluster,
    Role,
    /// It steers reads among replicas, of which there are none.
    ReadMode,
}

#[derive(Debug)]
pub struct Spec {
    pub name: &'static str,
    pub verb: Verb,
    /// With the name. A negative one is a least count.
    arity: i8,
    summary: &'static str,
}

const fn spec(name: &'static str, verb: Verb, arity: i8, summary: &'static str) -> Spec {
    Spec { name, verb, arity, summary }
}

pub const COMMANDS: &[Spec] = &[
    spec("get", Verb::Get, 2, "Reads a value"),
    spec("set", Verb::Set, -3, "Stores a value durably; takes NX, XX, EX, PX, EXAT, PXAT, KEEPTTL and PIN"),
    spec("del", Verb::Delete, -2, "Deletes keys, each by itself"),
    spec("unlink", Verb::Delete, -2, "The same as DEL"),
    spec("exists", Verb::Exists, -2, "Counts the keys that have a value"),
    spec("mget", Verb::Mget, -2, "Reads values at one moment"),
    spec("strlen", Verb::Strlen, 2, "Gives a value's size"),
    spec("getrange", Verb::Getrange, 4, "Reads a part of a value"),
    spec("type", Verb::Type, 2, "Says string or none"),
    spec("setnx", Verb::Setnx, 3, "Stores a value unless the key has one"),
    spec("setex", Verb::Setex(Unit::SECONDS), 4, "Stores a value for some seconds"),
    spec("psetex", Verb::Setex(Unit::MILLISECONDS), 4, "Stores a value for some milliseconds"),
    spec("getdel", Verb::Getdel, 2, "Reads a value and deletes it"),
    spec("touch", Verb::Touch, -2, "Counts the keys that have a value, and counts as their use in a cache"),
    spec("memory", Verb::Memory, -2, "Takes USAGE, which gives the bytes that a key takes on its drive"),
    spec(
        "expire",
        Verb::Expire(Unit::SECONDS),
        -3,
        "Has a value expire in some seconds; takes NX, XX, GT and LT",
    ),
    spec("pexpire", Verb::Expire(Unit::MILLISECONDS), -3, "The same as EXPIRE, in milliseconds"),
    spec("expireat", Verb::Expire(Unit::UNIX_SECONDS), -3, "The same as EXPIRE, at a Unix time"),
    spec("pexpireat", Verb::Expire(Unit::UNIX_MILLISECONDS), -3, "The same as EXPIREAT, in milliseconds"),
    spec("persist", Verb::Persist, 2, "Keeps a value from expiring"),
    spec("ttl", Verb::Ttl(Unit::SECONDS), 2, "Gives the seconds until a value expires"),
    spec("pttl", Verb::Ttl(Unit::MILLISECONDS), 2, "The same as TTL, in milliseconds"),
    spec("expiretime", Verb::Ttl(Unit::UNIX_SECONDS), 2, "Gives the Unix time at which a value expires"),
    spec("pexpiretime", Verb::Ttl(Unit::UNIX_MILLISECONDS), 2, "The same as EXPIRETIME, in milliseconds"),
    spec("multi", Verb::Multi, 1, "Begins a transaction of reads alone, or of one write"),
    spec("exec", Verb::Exec, 1, "Runs the transaction"),
    spec("discard", Verb::Discard, 1, "Drops the transaction"),
    spec("keys", Verb::Keys, 2, "Lists this shard's keys that match a pattern"),
    spec("flushdb", Verb::Flush, -1, "Deletes this shard's keys, if the config allows it"),
    spec("flushall", Verb::Flush, -1, "The same as FLUSHDB"),
    spec("time", Verb::Local(Local::Time), 1, "Gives the node's clock"),
    spec("slowlog", Verb::Local(Local::Slowlog), -2, "Takes GET, LEN and RESET"),
    spec("scan", Verb::Scan, -2, "Lists this shard's keys; takes MATCH, COUNT and TYPE"),
    spec("dbsize", Verb::Dbsize, 1, "Counts this shard's keys"),
    spec("ping", Verb::Local(Local::Ping), -1, "Answers"),
    spec("echo", Verb::Local(Local::Echo), 2, "Answers with its argument"),
    spec("auth", Verb::Local(Local::Auth), -2, "Gives the password"),
    spec("hello", Verb::Local(Local::Hello), -1, "Chooses RESP2 or RESP3; takes AUTH and SETNAME"),
    spec("select", Verb::Local(Local::Select), 2, "Takes only 0"),
    spec("info", Verb::Local(Local::Info), -1, "Describes this shard"),
    spec("quit", Verb::Local(Local::Quit), -1, "Closes the connection"),
    spec("client", Verb::Local(Local::Client), -2, "Takes ID, INFO, LIST, GETNAME, SETNAME and SETINFO"),
    spec("command", Verb::Local(Local::Command), -1, "Takes COUNT, DOCS, GETKEYS, INFO and LIST"),
    spec("config", Verb::Local(Local::Config), -2, "Takes GET"),
    spec("cluster", Verb::Local(Local::Cluster), -2, "Takes INFO, KEYSLOT, MYID, NODES, SHARDS and SLOTS"),
    spec("role", Verb::Local(Local::Role), 1, "Says master"),
    spec("readonly", Verb::Local(Local::ReadMode), 1, "Changes nothing: there are no replicas"),
    spec("readwrite", Verb::Local(Local::ReadMode), 1, "Changes nothing: there are no replicas"),
];

pub fn find(name: &[u8]) -> Option<&'static Spec> {
    COMMANDS.iter().find(|spec| is(name, spec.name))
}

/// The command that these arguments make.
pub fn recognise(arguments: &Arguments) -> Result<&'static Spec, Refusal> {
    let name = &arguments[0];
    match find(name) {
        Some(spec) if spec.takes(arguments.count()) => Ok(spec),
        Some(spec) => Err(Refusal::arity(spec.name)),
        None if is(name, "watch") || is(name, "unwatch") => Err(Refusal::new(
            "ERR WATCH is not supported; use SET with NX or XX, or the conditional writes of an nvmerail client",
        )),
        None => {
            let start: String = arguments.from(1).take(4).map(|word| format!("'{}' ", quote(word))).collect();
            Err(Refusal(format!("ERR unknown command '{}', with args beginning with: {start}", quote(name))))
        }
    }
}

impl Spec {
    fn takes(&self, count: usize) -> bool {
        let least = self.arity.unsigned_abs().into();
        count == least || (self.arity < 0 && count > least)
    }

    pub fn writes(&self) -> bool {
        self.value_place().is_some()
            || matches!(
                self.verb,
                Verb::Getdel | Verb::Delete | Verb::Expire(_) | Verb::Persist | Verb::Flush
            )
    }

    /// Which of its arguments is a value to store.
    pub fn value_place(&self) -> Option<usize> {
        match self.verb {
            Verb::Set | Verb::Setnx => Some(2),
            Verb::Setex(_) => Some(3),
            _ => None,
        }
    }

    pub fn is_allowed_before_auth(&self) -> bool {
        matches!(self.verb, Verb::Local(Local::Auth | Local::Hello | Local::Quit))
    }

    /// The places of the first and the last key: 0 if there is none, and -1 if they go on to the end.
    fn key_places(&self) -> (u8, i8) {
        match self.verb {
            Verb::Delete | Verb::Exists | Verb::Touch | Verb::Mget => (1, -1),
            Verb::Memory => (2, 2),
            Verb::Scan | Verb::Keys | Verb::Dbsize | Verb::Flush => (0, 0),
            Verb::Multi | Verb::Exec | Verb::Discard | Verb::Local(_) => (0, 0),
            _ => (1, 1),
        }
    }

    /// The places of the keys among so many arguments.
    pub fn keys(&self, count: usize) -> Range<usize> {
        let (first, last) = self.key_places();
        usize::from(first.max(1))..usize::try_from(last).map_or(count, |last| count.min(last + 1))
    }

    fn describe(&self, output: &mut Output) {
        let words = |output: &mut Output, words: &[&'static str]| {
            output.set(words.len());
            words.iter().for_each(|word| output.simple(word));
        };
        let (flags, categories, access): (&[_], &[_], &[_]) = match self.verb {
            _ if self.writes() => (&["write"], &["@write"], &["RW"]),
            _ if self.is_allowed_before_auth() => (&["no_auth"], &["@connection"], &[]),
            Verb::Local(_) => (&[], &["@connection"], &[]),
            Verb::Multi | Verb::Exec | Verb::Discard => (&[], &["@transaction"], &[]),
            _ => (&["readonly"], &["@read"], &["RO"]),
        };
        let tips: &[_] = match self.verb {
            Verb::Dbsize => &["request_policy:all_shards", "response_policy:agg_sum"],
            Verb::Flush => &["request_policy:all_shards", "response_policy:all_succeeded"],
            Verb::Keys => &["request_policy:all_shards"],
            _ => &[],
        };
        let (first_key, last_key) = self.key_places();
        let has_keys = first_key > 0;
        output.array(10);
        output.bulk(self.name).integer(self.arity);
        words(output, flags);
        [first_key.cast_signed(), last_key, has_keys.into()]
            .into_iter()
            .for_each(|place| output.integer(place));
        words(output, categories);
        output.set(tips.len());
        tips.iter().for_each(|tip| _ = output.bulk(tip));
        output.set(has_keys.into());
        if has_keys {
            output.map(3);
            words(output.bulk("flags"), access);
            output.bulk("begin_search").map(2);
            output.bulk("type").bulk("index").bulk("spec").map(1);
            output.bulk("index").integer(first_key);
            output.bulk("find_keys").map(2);
            output.bulk("type").bulk("range").bulk("spec").map(3);
            for (field, number) in [("lastkey", last_key.min(0)), ("keystep", 1), ("limit", 0)] {
                output.bulk(field).integer(number);
            }
        }
        output.set(0);
    }
}

pub fn command(arguments: &Arguments, output: &mut Output) -> Result<(), Refusal> {
    let (word, names) = (arguments.from(1).next().unwrap_or(b"info"), arguments.from(2));
    let wanted: Vec<_> = match names.len() {
        0 => COMMANDS.iter().map(Some).collect(),
        1..=1024 => names.clone().map(find).collect(),
        _ => return Err(Refusal::arity("command")),
    };
    match &word.to_ascii_lowercase()[..] {
        b"count" if names.len() == 0 => output.integer(COMMANDS.len()),
        b"list" if names.len() == 0 => {
            output.array(COMMANDS.len());
            COMMANDS.iter().for_each(|spec| _ = output.bulk(spec.name));
        }
        b"info" => {
            output.array(wanted.len());
            for spec in wanted {
                match spec {
                    Some(spec) => spec.describe(output),
                    None => output.null(),
                }
            }
        }
        b"docs" => {
            output.map(wanted.iter().flatten().count());
            for spec in wanted.into_iter().flatten() {
                let group = if matches!(spec.verb, Verb::Local(_)) { "connection" } else { "string" };
                output.bulk(spec.name).map(3);
                output
                    .bulk("summary")
                    .bulk(spec.summary)
                    .bulk("since")
                    .bulk("0.1.0")
                    .bulk("group")
                    .bulk(group);
            }
        }
        b"getkeys" if names.len() > 0 => {
            let keys = wanted[0].filter(|spec| spec.takes(names.len())).map(|spec| spec.keys(names.len()));
            let keys = keys
                .filter(|keys| !keys.is_empty())
                .ok_or(Refusal::new("ERR The command has no key arguments"))?;
            output.array(keys.len());
            keys.for_each(|place| _ = output.bulk(&arguments[2 + place]));
        }
        _ => return Err(Refusal::subcommand("COMMAND", word)),
    }
    Ok(())
}
