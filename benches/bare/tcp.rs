//! GETs over loopback TCP. Both ends poll, and both check every CRC.

use std::collections::VecDeque;
use std::io::{ErrorKind, IoSlice, Read, Write};
use std::net::{TcpListener, TcpStream};

use super::drive::{Done, Drive};
use super::{Meter, Options, check};
use nvmerail_proto::limits::CHUNK;
use nvmerail_sys::host::cpu;
use nvmerail_sys::memory::Buffer;

/// The size of a request, and of a reply's head.
const HEAD: usize = 64;
/// Smaller and larger batches of small values were slower.
const BATCH: usize = 8;

pub fn run(options: &Options, drive: Drive, meter: Meter, client_cpu: usize) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let sockets = [TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0];
    for socket in &sockets {
        socket.set_nonblocking(true).and(socket.set_nodelay(true)).unwrap();
    }
    std::thread::scope(|scope| {
        scope.spawn(|| {
            cpu::pin(&[client_cpu]).unwrap();
            request(options, &sockets[0], meter);
        });
        serve(options.size, &sockets[1], drive);
    });
}

fn moved(outcome: std::io::Result<usize>) -> usize {
    outcome.unwrap_or_else(|error| if error.kind() == ErrorKind::WouldBlock { 0 } else { panic!("{error}") })
}

/// Each request has a buffer of its own, as a caller would.
fn request(options: &Options, mut socket: &TcpStream, mut meter: Meter) {
    let (reply, requests) = (HEAD + options.size, vec![0; HEAD * options.depth]);
    let mut buffers = Buffer::allocate(1, reply * options.depth).unwrap().remove(0);
    let (mut received, mut checked) = (0, 0);
    socket.write_all(&requests).unwrap();
    loop {
        let end = buffers.len().min(checked + reply.max(CHUNK));
        received += moved(socket.read(&mut buffers[received..end]));
        let whole = buffers[checked..received].chunks_exact(reply).map(|reply| check(&reply[HEAD..])).count();
        if whole > 0 {
            socket.write_all(&requests[..HEAD * whole]).unwrap();
            meter.count(whole);
            checked += whole * reply;
        }
        if checked == buffers.len() {
            (received, checked) = (0, 0);
        }
    }
}

fn serve(size: usize, mut socket: &TcpStream, mut drive: Drive) {
    let (mut replies, mut sent, mut asked_bytes) = (VecDeque::new(), 0, 0);
    let batch = BATCH.min(CHUNK.div_ceil(size));
    loop {
        for _ in 0..batch {
            let Some(Done::Read(buf)) = drive.reap() else { break };
            check(&buf[..size]);
            replies.push_back(buf);
        }
        asked_bytes += moved(socket.read(&mut [0; 64 * HEAD]));
        let mut started = 0;
        while asked_bytes >= HEAD && drive.has_room() {
            drive.read_at_random();
            (asked_bytes, started) = (asked_bytes - HEAD, started + 1);
            if started % BATCH == 0 {
                drive.submit();
            }
        }
        drive.submit();
        if !replies.is_empty() {
            let parts = replies.iter().take(2 * batch).flat_map(|buf| [&[0; HEAD][..], &buf[..size]]);
            let mut parts = Vec::from_iter(parts.map(IoSlice::new));
            let mut rest = &mut parts[..];
            IoSlice::advance_slices(&mut rest, sent);
            sent += moved(socket.write_vectored(rest));
            replies.drain(..sent / (HEAD + size));
            sent %= HEAD + size;
        }
    }
}
