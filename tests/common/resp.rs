//! A small Redis client, which can stop or misbehave at any byte.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use nvmerail::config::{Address, Scheme};
use nvmerail::node::{Node, Scaffold};

use crate::fixture::scaffold;

#[derive(Clone, PartialEq)]
pub enum Reply {
    Simple(String),
    Error(String),
    Integer(i64),
    Null,
    Bulk(Vec<u8>),
    /// With its mark: an array, a set, or a map with keys and values in turn.
    Many(char, Vec<Reply>),
}

impl std::fmt::Debug for Reply {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Simple(text) => write!(f, "+{text}"),
            Self::Error(text) => write!(f, "-{text}"),
            Self::Integer(number) => write!(f, ":{number}"),
            Self::Null => f.write_str("null"),
            Self::Bulk(bytes) if bytes.len() > 60 => write!(f, "{} bytes", bytes.len()),
            Self::Bulk(bytes) => write!(f, "'{}'", bytes.escape_ascii()),
            Self::Many(mark, items) => write!(f, "{mark}{items:?}"),
        }
    }
}

impl Reply {
    pub fn ok() -> Self {
        Self::Simple("OK".to_owned())
    }

    #[track_caller]
    pub fn text(&self) -> String {
        let Self::Bulk(bytes) = self else { panic!("{self:?} is no text") };
        String::from_utf8(bytes.clone()).unwrap()
    }

    #[track_caller]
    pub fn items(&self) -> &[Self] {
        let Self::Many(_, items) = self else { panic!("{self:?} has no items") };
        items
    }

    #[track_caller]
    pub fn assert_error(&self, words: &str) {
        assert!(
            matches!(self, Self::Error(text) if text.contains(words)),
            "{self:?} is no error with {words:?}"
        );
    }
}

pub fn encode(words: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let mut bytes = format!("*{}\r\n", words.len()).into_bytes();
    for word in words.iter().map(AsRef::as_ref) {
        [format!("${}\r\n", word.len()).as_bytes(), word, b"\r\n"]
            .iter()
            .for_each(|part| bytes.extend_from_slice(part));
    }
    bytes
}

/// The usual small node, with a `redis://` address after its `tcp://` one.
pub fn with_redis() -> Scaffold {
    scaffold().listen(["tcp://127.0.0.1:0", "redis://127.0.0.1:0"].map(|url| url.parse().unwrap()))
}

pub struct Redis(BufReader<TcpStream>);

impl Redis {
    pub fn at(host: &str, port: u16) -> Self {
        let (socket, patience) = (TcpStream::connect((host, port)).unwrap(), Some(Duration::from_secs(120)));
        socket
            .set_read_timeout(patience)
            .and(socket.set_write_timeout(patience))
            .and(socket.set_nodelay(true))
            .unwrap();
        Self(BufReader::new(socket))
    }

    /// To the first of them that speaks Redis.
    pub fn among(addresses: &[Address]) -> Self {
        let address = addresses.iter().find(|address| address.scheme() == Scheme::Redis).unwrap();
        Self::at(address.host(), address.port())
    }

    pub fn to(node: &Node) -> Self {
        Self::among(node.addresses())
    }

    pub fn socket(&self) -> &TcpStream {
        self.0.get_ref()
    }

    #[track_caller]
    pub fn send(&self, bytes: &[u8]) {
        self.socket().write_all(bytes).unwrap();
    }

    #[track_caller]
    pub fn call(&mut self, words: &[&[u8]]) -> Reply {
        self.send(&encode(words));
        self.reply()
    }

    /// The words of `line` are one command.
    #[track_caller]
    pub fn ask(&mut self, line: &str) -> Reply {
        self.call(&Vec::from_iter(line.split(' ').map(str::as_bytes)))
    }

    #[track_caller]
    pub fn reply(&mut self) -> Reply {
        let mut line = String::new();
        self.0.read_line(&mut line).unwrap();
        let (mark, rest) = line.strip_suffix("\r\n").expect("the connection has closed").split_at(1);
        match (mark.chars().next().unwrap(), rest) {
            ('+', _) => Reply::Simple(rest.to_owned()),
            ('-', _) => Reply::Error(rest.to_owned()),
            (':', _) => Reply::Integer(rest.parse().unwrap()),
            ('_', "") => Reply::Many('_', Vec::new()),
            ('$', "-1") => Reply::Null,
            ('$' | '=', len) => {
                let mut bytes = vec![0; len.parse::<usize>().unwrap() + 2];
                self.0.read_exact(&mut bytes).unwrap();
                assert_eq!(bytes.split_off(bytes.len() - 2), b"\r\n");
                Reply::Bulk(bytes)
            }
            (mark, len) => {
                let count = len.parse::<usize>().unwrap() * if mark == '%' { 2 } else { 1 };
                Reply::Many(mark, (0..count).map(|_| self.reply()).collect())
            }
        }
    }

    /// All that comes until the connection closes.
    #[track_caller]
    pub fn rest(&mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        let outcome = self.0.read_to_end(&mut bytes);
        assert!(
            outcome.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::ConnectionReset),
            "{outcome:?}"
        );
        bytes
    }

    /// The keys of a whole SCAN with these options, sorted.
    pub fn scan(&mut self, options: &[&[u8]]) -> Vec<Vec<u8>> {
        let (mut cursor, mut keys) = ("0".to_owned(), Vec::new());
        loop {
            let page = self.call(&[&[&b"SCAN"[..], cursor.as_bytes()], options].concat());
            for key in page.items()[1].items() {
                let Reply::Bulk(key) = key else { panic!("{key:?} is no key") };
                keys.push(key.clone());
            }
            cursor = page.items()[0].text();
            if cursor == "0" {
                keys.sort();
                return keys;
            }
        }
    }
}
