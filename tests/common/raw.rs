//! A TCP client written from `docs/protocol.md` alone, which can stop or misbehave at any byte.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::fixture::{KIB, MIB};

pub const TOKEN: &str = "open sesame";

pub mod kind {
    pub const PROOF: u16 = 1;
    pub const WELCOME: u16 = 2;
    pub const DENIED: u16 = 3;
    pub const REQUEST: u16 = 4;
    pub const REPLY: u16 = 5;
    pub const PULL: u16 = 6;
    pub const DATA: u16 = 7;
    pub const GOODBYE: u16 = 9;
}

pub mod op {
    pub const GET: u8 = 1;
    pub const PUT: u8 = 2;
    pub const DELETE: u8 = 3;
    pub const STAT: u8 = 4;
    pub const LIST: u8 = 5;
    pub const STATUS: u8 = 6;
    pub const MAP: u8 = 8;
}

/// A frame up to the end of its message.
pub fn head(kind: u16, message: &[u8], payload_len: usize) -> Vec<u8> {
    let (message_len, payload_len) =
        (u16::try_from(message.len()).unwrap(), u32::try_from(payload_len).unwrap());
    let checked =
        [&kind.to_le_bytes()[..], &message_len.to_le_bytes(), &payload_len.to_le_bytes(), message].concat();
    [&[0; 4][..], &crc_fast::crc32_iscsi(&checked).to_le_bytes(), &checked].concat()
}

/// The head of a request from offset 0. A PUT's digests are zeros, so no value matches them.
pub fn request(id: u32, op: u8, key: &[u8], length: usize) -> Vec<u8> {
    let digests = vec![0; if op == op::PUT { 4 * length.div_ceil(MIB) } else { 0 }];
    let message = [
        &id.to_le_bytes()[..],
        &[op, 0],
        &u16::try_from(key.len()).unwrap().to_le_bytes(),
        &[0; 16],
        &length.to_le_bytes(),
        &u32::MAX.to_le_bytes(),
        &[0; 12],
        key,
        &digests,
    ];
    head(kind::REQUEST, &message.concat(), if op == op::PUT && length <= 4 * KIB { length } else { 0 })
}

pub fn hello(worker: u16) -> Vec<u8> {
    [&b"nvmerail"[..], &[1, 0, 1, 0], &worker.to_le_bytes(), &[0; 2], &[7; 32]].concat()
}

pub fn signature(token: &str, greetings: &[u8], role: &str) -> Vec<u8> {
    let mac = Hmac::<Sha256>::new_from_slice(token.as_bytes()).unwrap();
    mac.chain_update(greetings).chain_update(role).finalize().into_bytes().to_vec()
}

#[derive(Debug)]
pub struct Frame {
    pub kind: u16,
    pub message: Vec<u8>,
    pub payload: Vec<u8>,
}

impl Frame {
    #[track_caller]
    pub fn status(&self) -> u8 {
        assert_eq!(self.kind, kind::REPLY, "{}", self.text());
        self.message[4]
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.message).into_owned()
    }
}

pub struct Raw {
    pub socket: TcpStream,
    /// The hello and the challenge, once they have been exchanged.
    pub greetings: Vec<u8>,
}

impl Raw {
    pub fn on(socket: TcpStream) -> Self {
        socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        socket.set_nodelay(true).unwrap();
        Self { socket, greetings: Vec::new() }
    }

    pub fn silent(url: &str) -> Self {
        Self::on(TcpStream::connect(url.strip_prefix("tcp://").unwrap()).unwrap())
    }

    pub fn greeted(url: &str, worker: u16) -> Self {
        let mut raw = Self::silent(url);
        raw.send(&hello(worker));
        raw.greetings = [hello(worker), raw.take(48).unwrap()].concat();
        raw
    }

    pub fn open(url: &str, worker: u16) -> Self {
        let mut raw = Self::greeted(url, worker);
        raw.send(&raw.proof(TOKEN));
        raw.expect(kind::WELCOME);
        raw
    }

    pub fn proof(&self, token: &str) -> Vec<u8> {
        head(kind::PROOF, &signature(token, &self.greetings, "client"), 0)
    }

    /// The other side may have hung up, which the next read shows.
    pub fn send(&self, bytes: &[u8]) {
        if let Err(error) = (&self.socket).write_all(bytes) {
            assert!(matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset), "{error}");
        }
    }

    /// `None` if the connection ends first.
    pub fn take(&self, len: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; len];
        match (&self.socket).read_exact(&mut bytes) {
            Err(error) if matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) => {
                None
            }
            other => other.map(|()| Some(bytes)).expect("the other side neither answered nor hung up"),
        }
    }

    pub fn has_bytes(&self) -> bool {
        rustix::io::ioctl_fionread(&self.socket).unwrap() > 0
    }

    pub fn frame(&self) -> Option<Frame> {
        let prefix = self.take(16)?;
        let short = |at: usize| u16::from_le_bytes([prefix[at], prefix[at + 1]]);
        let message = self.take(short(10).into())?;
        let payload = self.take(u32::from_le_bytes(prefix[12..].try_into().unwrap()) as usize)?;
        assert_eq!(head(short(8), &message, payload.len())[..16], prefix);
        Some(Frame { kind: short(8), message, payload })
    }

    #[track_caller]
    pub fn expect(&mut self, kind: u16) -> Frame {
        let frame = self.frame().expect("the connection ended");
        assert_eq!(frame.kind, kind, "{}", frame.text());
        frame
    }

    /// Every frame until the connection ends.
    pub fn rest(&self) -> Vec<Frame> {
        std::iter::from_fn(|| self.frame()).collect()
    }

    /// Checks that the connection ends with a goodbye that has these words.
    #[track_caller]
    pub fn assert_disconnected(&self, words: &str) {
        let last = self.rest().pop().unwrap_or_else(|| panic!("no frame said {words:?}"));
        assert!(last.kind == kind::GOODBYE && last.text().contains(words), "no {words:?} in {}", last.text());
    }

    /// Opens a connection that asks to store a MiB, which it never sends.
    pub fn stalled(url: &str, worker: u16) -> Self {
        let raw = Self::open(url, worker);
        raw.send(&request(0, op::PUT, format!("stalled/{}", fastrand::u64(..)).as_bytes(), MIB));
        raw
    }
}
