//! GETs, PUTs or a move over loopback TCP. Both ends check every CRC.

use std::collections::VecDeque;
use std::io::{ErrorKind, IoSlice, Read, Write};
use std::net::{TcpListener, TcpStream};

use super::commits::Commits;
use super::drive::{Done, Drive};
use super::{Meter, Options, check};
use nvmerail_proto::limits::CHUNK;
use nvmerail_sys::host::cpu;
use nvmerail_sys::memory::Buffer;

/// The size of a request, and of a reply's head.
const HEAD: usize = 64;
/// Smaller and larger batches of small values were slower.
const BATCH: usize = 8;
/// With more, reads would leave the cache before their turn.
const MOST_UNCHECKED: usize = 5;

pub fn run(options: &Options, drive: Drive, meter: Meter, client_cpu: usize) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let sockets = [TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0];
    for socket in &sockets {
        nvmerail_net::socket::configure(socket).unwrap();
    }
    assert!([0, 100].contains(&options.put_percent), "a client sends only GETs, or only PUTs");
    let is_put = options.put_percent == 100;
    std::thread::scope(|scope| {
        scope.spawn(|| {
            cpu::pin(&[client_cpu]).unwrap();
            match &options.copy_to {
                Some(file) => copy(options, &sockets[0], Drive::open(file, options), meter),
                None if is_put => put(options, &sockets[0], meter),
                None => get(options, &sockets[0], meter),
            }
        });
        if is_put { serve_puts(options, &sockets[1], drive) } else { serve_gets(options, &sockets[1], drive) }
    });
}

fn moved(outcome: std::io::Result<usize>) -> usize {
    outcome.unwrap_or_else(|error| if error.kind() == ErrorKind::WouldBlock { 0 } else { panic!("{error}") })
}

/// Each request has a buffer of its own, as a caller would.
fn get(options: &Options, mut socket: &TcpStream, mut meter: Meter) {
    let (reply, requests) = (HEAD + options.size, vec![0; HEAD * options.depth]);
    let mut buffers = Buffer::allocate(1, reply * options.depth).unwrap().remove(0);
    let (mut received, mut checked) = (0, 0);
    socket.write_all(&requests).unwrap();
    loop {
        let end = buffers.len().min(checked + reply.max(CHUNK));
        received += moved(socket.read(&mut buffers[received..end]));
        let whole = buffers[checked..received].chunks_exact(reply).map(|reply| check(&reply[HEAD..])).count();
        if whole > 0 {
            checked += whole * reply;
            let next = match options.batches {
                true => options.depth * usize::from(checked == buffers.len()),
                false => whole,
            };
            socket.write_all(&requests[..HEAD * next]).unwrap();
            meter.count(whole);
        }
        if checked == buffers.len() {
            (received, checked) = (0, 0);
        }
    }
}

/// Each value goes from the socket straight to where a drive can take it.
fn copy(options: &Options, mut socket: &TcpStream, mut drive: Drive, mut meter: Meter) {
    let (size, requests) = (options.size, vec![0; HEAD * options.depth]);
    let (mut buf, mut head, mut received, mut commits) = (drive.buffer(), [0; HEAD], 0, Commits::default());
    socket.write_all(&requests).unwrap();
    loop {
        let mut durable = 0;
        while let Some(done) = drive.reap() {
            durable += commits.note(&done, &mut drive);
        }
        commits.flush_if_due(&mut drive);
        drive.submit();
        socket.write_all(&requests[..HEAD * durable]).unwrap();
        meter.count(durable);
        if drive.has_room() {
            let rest = if received < HEAD { &mut head[received..] } else { &mut buf[received - HEAD..size] };
            received += moved(socket.read(rest));
        }
        if received == HEAD + size {
            check(&buf[..size]);
            let full = std::mem::replace(&mut buf, drive.buffer());
            drive.write_at_random(full);
            received = 0;
        }
        // The kernel flushes in a thread.
        std::thread::yield_now();
    }
}

fn start_reads(asked_bytes: &mut usize, unchecked: usize, drive: &mut Drive) {
    let mut started = 0;
    while *asked_bytes >= HEAD && drive.has_room() && unchecked < MOST_UNCHECKED {
        drive.read_at_random();
        (*asked_bytes, started) = (*asked_bytes - HEAD, started + 1);
        if started % BATCH == 0 {
            drive.submit();
        }
    }
    drive.submit();
}

fn serve_gets(options: &Options, mut socket: &TcpStream, mut drive: Drive) {
    let (size, mut replies, mut sent, mut asked_bytes) = (options.size, VecDeque::new(), 0, 0);
    let (batch, mut unchecked) = (BATCH.min(CHUNK.div_ceil(size)), VecDeque::new());
    loop {
        // The drive gets its next reads before the last ones are checked.
        if options.batches {
            unchecked.extend(std::iter::from_fn(|| drive.reap()));
            start_reads(&mut asked_bytes, unchecked.len(), &mut drive);
        }
        for _ in 0..batch {
            let Some(Done::Read(buf)) = unchecked.pop_front().or_else(|| drive.reap()) else { break };
            check(&buf[..size]);
            replies.push_back(buf);
        }
        asked_bytes += moved(socket.read(&mut [0; 64 * HEAD]));
        start_reads(&mut asked_bytes, unchecked.len(), &mut drive);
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

/// It sleeps while it waits, since polling was slower.
fn put(options: &Options, mut socket: &TcpStream, mut meter: Meter) {
    let (request, mut requests) = (HEAD + options.size, vec![0; (HEAD + options.size) * options.depth]);
    fastrand::fill(&mut requests);
    socket.set_nonblocking(false).unwrap();
    let mut answered_bytes = HEAD * options.depth;
    loop {
        let next = &requests[..answered_bytes / HEAD * request];
        next.chunks(request).for_each(|request| check(&request[HEAD..]));
        socket.write_all(next).unwrap();
        meter.count(answered_bytes / HEAD);
        answered_bytes = answered_bytes % HEAD + socket.read(&mut [0; 64 * HEAD]).unwrap();
    }
}

/// Small values are read from the socket in batches, and then copied to where a drive can take them.
fn serve_puts(options: &Options, mut socket: &TcpStream, mut drive: Drive) {
    let (request, replies) = (HEAD + options.size, vec![0; HEAD * options.depth]);
    let (mut staging, mut received, mut commits) = (vec![0; request * options.depth], 0, Commits::default());
    loop {
        let mut durable = 0;
        while let Some(done) = drive.reap() {
            durable += commits.note(&done, &mut drive);
        }
        commits.flush_if_due(&mut drive);
        drive.submit();
        socket.write_all(&replies[..HEAD * durable]).unwrap();
        received += moved(socket.read(&mut staging[received..]));
        for request in staging[..received].chunks_exact(request) {
            let mut buf = drive.buffer();
            buf[..options.size].copy_from_slice(&request[HEAD..]);
            check(&buf[..options.size]);
            drive.write_at_random(buf);
        }
        drive.submit();
        staging.copy_within(received - received % request..received, 0);
        received %= request;
        // The kernel flushes in a thread.
        std::thread::yield_now();
    }
}
