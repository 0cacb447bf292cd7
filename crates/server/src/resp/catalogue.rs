//! The commands that there are, and COMMAND, from which cluster clients learn where each has its keys.

use std::ops::Range;

use super::arguments::Arguments;
use super::output::Output;
use super::{Refusal, is, quote};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Get,
    Set,
    Delete,
    Exists,
    Mget,
    Strlen,
    Getrange,
    Type,
    Scan,
    Local(Local),
}

/// Those that no drive has a part in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Local {
    Dbsize,
    Ping,
    Echo,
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

pub const COMMANDS: [Spec; 25] = [
    spec("get", Verb::Get, 2, "Reads a value"),
    spec("set", Verb::Set, -3, "Stores a value durably; takes NX or XX"),
    spec("del", Verb::Delete, -2, "Deletes keys, each by itself"),
    spec("unlink", Verb::Delete, -2, "The same as DEL"),
    spec("exists", Verb::Exists, -2, "Counts the keys that have a value"),
    spec("mget", Verb::Mget, -2, "Reads values, each by itself"),
    spec("strlen", Verb::Strlen, 2, "Gives a value's size"),
    spec("getrange", Verb::Getrange, 4, "Reads a part of a value"),
    spec("type", Verb::Type, 2, "Says string or none"),
    spec("scan", Verb::Scan, -2, "Lists this shard's keys; takes MATCH, COUNT and TYPE"),
    spec("dbsize", Verb::Local(Local::Dbsize), 1, "Counts this shard's keys"),
    spec("ping", Verb::Local(Local::Ping), -1, "Answers"),
    spec("echo", Verb::Local(Local::Echo), 2, "Answers with its argument"),
    spec("auth", Verb::Local(Local::Auth), -2, "Gives the password"),
    spec("hello", Verb::Local(Local::Hello), -1, "Chooses RESP2 or RESP3; takes AUTH and SETNAME"),
    spec("select", Verb::Local(Local::Select), 2, "Takes only 0"),
    spec("info", Verb::Local(Local::Info), -1, "Describes this shard"),
    spec("quit", Verb::Local(Local::Quit), -1, "Closes the connection"),
    spec("client", Verb::Local(Local::Client), -2, "Takes ID, INFO, GETNAME, SETNAME and SETINFO"),
    spec("command", Verb::Local(Local::Command), -1, "Takes COUNT, DOCS, GETKEYS, INFO and LIST"),
    spec("config", Verb::Local(Local::Config), -2, "Takes GET"),
    spec("cluster", Verb::Local(Local::Cluster), -2, "Takes INFO, KEYSLOT, MYID, NODES, SHARDS and SLOTS"),
    spec("role", Verb::Local(Local::Role), 1, "Says master"),
    spec("readonly", Verb::Local(Local::ReadMode), 1, "Changes nothing: there are no replicas"),
    spec("readwrite", Verb::Local(Local::ReadMode), 1, "Changes nothing: there are no replicas"),
];

const OF_EXPIRY: [&str; 12] = [
    "expire",
    "expireat",
    "expiretime",
    "getex",
    "persist",
    "pexpire",
    "pexpireat",
    "pexpiretime",
    "psetex",
    "pttl",
    "setex",
    "ttl",
];
const OF_TRANSACTIONS: [&str; 5] = ["multi", "exec", "discard", "watch", "unwatch"];

pub fn no_expiry() -> Refusal {
    Refusal::new(
        "ERR expiry is not supported, and no value was stored; leave it out, and set when_full = \"evict\" for a cache",
    )
}

fn find(name: &[u8]) -> Option<&'static Spec> {
    COMMANDS.iter().find(|spec| is(name, spec.name))
}

/// The command that these arguments make.
pub fn recognise(arguments: &Arguments) -> Result<&'static Spec, Refusal> {
    let name = &arguments[0];
    match find(name) {
        Some(spec) if spec.takes(arguments.count()) => Ok(spec),
        Some(spec) => Err(Refusal::arity(spec.name)),
        None if OF_EXPIRY.iter().any(|known| is(name, known)) => Err(no_expiry()),
        None if OF_TRANSACTIONS.iter().any(|known| is(name, known)) => Err(Refusal::new(
            "ERR transactions are not supported; use a plain pipeline. After a MULTI, writes are refused until EXEC or DISCARD",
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
        matches!(self.verb, Verb::Set | Verb::Delete)
    }

    pub fn is_allowed_before_auth(&self) -> bool {
        matches!(self.verb, Verb::Local(Local::Auth | Local::Hello | Local::Quit))
    }

    /// The place of the last key: 0 if there is none, and -1 if they go on to the end.
    fn last_key(&self) -> i8 {
        match self.verb {
            Verb::Delete | Verb::Exists | Verb::Mget => -1,
            Verb::Scan | Verb::Local(_) => 0,
            _ => 1,
        }
    }

    /// The places of the keys among so many arguments.
    pub fn keys(&self, count: usize) -> Range<usize> {
        1..usize::try_from(self.last_key()).map_or(count, |last| last + 1)
    }

    fn describe(&self, output: &mut Output) {
        let words = |output: &mut Output, words: &[&'static str]| {
            output.set(words.len());
            words.iter().for_each(|word| output.simple(word));
        };
        let (flags, categories, access): (&[_], &[_], &[_]) = match self.verb {
            _ if self.writes() => (&["write"], &["@write"], &["RW"]),
            _ if self.is_allowed_before_auth() => (&["no_auth"], &["@connection"], &[]),
            Verb::Local(local) if local != Local::Dbsize => (&[], &["@connection"], &[]),
            _ => (&["readonly"], &["@read"], &["RO"]),
        };
        let tips: &[_] = match self.verb {
            Verb::Local(Local::Dbsize) => &["request_policy:all_shards", "response_policy:agg_sum"],
            _ => &[],
        };
        let has_keys = self.last_key() != 0;
        output.array(10);
        output.bulk(self.name).integer(self.arity);
        words(output, flags);
        [has_keys.into(), self.last_key(), has_keys.into()]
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
            output.bulk("index").integer(1);
            output.bulk("find_keys").map(2);
            output.bulk("type").bulk("range").bulk("spec").map(3);
            for (field, number) in [("lastkey", self.last_key().min(0)), ("keystep", 1), ("limit", 0)] {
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
