//! Reading a TOML file however it was saved, with errors that give the line and the fix.

use std::io::{self, Read};
use std::path::Path;

use serde::de::DeserializeOwned;

use super::ConfigError;
use crate::text::{nearest, one_line};

const MAX_FILE: u64 = 1 << 20;

pub fn read_text(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MAX_FILE + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE {
        return Err(io::Error::other("it is too large to be one"));
    }
    decode(bytes).ok_or_else(|| io::Error::other("it is not text; save it as UTF-8"))
}

/// `top_level` has the keys that belong above the first table.
pub fn from_toml<T: DeserializeOwned>(text: &str, path: &Path, top_level: &[&str]) -> Result<T, ConfigError> {
    let text = text.trim_start_matches('\u{feff}');
    toml::from_str(text).map_err(|error| {
        let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start)];
        let line = 1 + before.iter().filter(|&&byte| byte == b'\n').count();
        let problem = explain(error.message(), text.lines().nth(line - 1).unwrap_or(""), top_level);
        ConfigError::Line { path: path.to_owned(), line, problem: one_line(&problem) }
    })
}

/// UTF-8, or UTF-16 with a byte order mark, as Windows tools write it. The mark is dropped.
pub fn decode(bytes: Vec<u8>) -> Option<String> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    (!is_malformed).then(|| text.into_owned())
}

/// An error goes to the log, where no secret may be.
fn may_hold_a_secret(line: &str) -> bool {
    let (key, value) = line.split_once(['=', ':']).unwrap_or((line, ""));
    let key = key.trim().to_ascii_lowercase();
    let names_one = key == "redis" && !value.contains('{')
        || ["token", "password", "secret"].iter().any(|word| key.ends_with(word));
    names_one || line.split("://").skip(1).any(|url| url.contains('@'))
}

/// Recognises a token file that was given in place of the config.
fn is_a_lone_word(line: &str) -> bool {
    let word = line.trim_end_matches('=');
    !word.is_empty() && !word.contains([' ', '\t', '=', '"', '\'', '[', ']'])
}

/// Turns the parser's message into one that gives the fix.
fn explain(message: &str, line: &str, top_level: &[&str]) -> String {
    if message.starts_with("unknown field") {
        let mut quoted = message.split('`').skip(1).step_by(2);
        let key = quoted.next().unwrap_or_default();
        if top_level.contains(&key) {
            return format!("`{key}` is not a key of this table; move it above the first [table]");
        }
        let known: Vec<_> = quoted.collect();
        if ["node", "addresses", "slots"].contains(&key) && known.contains(&"drives") {
            return format!("`{key}` is a key of a cluster map; give the node's config instead");
        }
        let nearest = nearest(key, known.iter().copied()).unwrap_or_default();
        let known = known.join(", ");
        return format!("unknown key `{key}`; did you mean `{nearest}`? This table takes {known}");
    }
    let line = line.trim();
    if may_hold_a_secret(line) {
        return "this line may hold a secret, so it is not shown; put that in a file of its own, and name the \
                file in `token_file` or `redis.password_file`"
            .to_owned();
    }
    if is_a_lone_word(line) {
        return "this line is not `key = value`, and is not shown since it may be a secret; check that this is \
                the right file"
            .to_owned();
    }
    let excerpt: String = line.chars().take(100).collect();
    if let Some((found, _rust_name)) = message.split_once(", expected struct").filter(|_| line != "[shard]") {
        let fix = match line.split('=').next().unwrap_or_default().trim() {
            table @ ("scrub" | "deallocate") => {
                format!("{table}.rate = \"off\", or another value for that key")
            }
            _ => "its name in [brackets] and its keys below".to_owned(),
        };
        return format!("{found}; this is a table, so write {fix} (in `{excerpt}`)");
    }
    let hint = match line {
        "[shard]" => "; write [[shard]]",
        _ if message.contains("expected a sequence") => "; put the value in [brackets]",
        _ if line.contains(['\u{201c}', '\u{201d}', '\u{2018}', '\u{2019}']) => "; use straight quotes",
        _ if line.contains(['\u{a0}', '\u{202f}']) => "; the line has a no-break space, so type it again",
        _ => "",
    };
    format!("{message}{hint} (in `{excerpt}`)")
}
