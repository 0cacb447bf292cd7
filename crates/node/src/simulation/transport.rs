//! Both ends of a connection through memory, for the simulator. The frames and the session are real.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use slab::Slab;
use zerocopy::IntoBytes;

use nvmerail_net::connection::{OnReply, RequestBuffers};
use nvmerail_net::{ClientConnection, ConnectionError};
use nvmerail_proto::config::Scheme;
use nvmerail_proto::wire::{
    Challenge, Frame, Head, Hello, Kind, Malformed, Remote, Renewal, Reply, Request, Transcript, Transfer,
};
use nvmerail_server::{ClientInfo, ConnectionId, Fetch, HandshakeConfig, Session, Sink, Transport};
use nvmerail_sys::host::wake::Watch;
use nvmerail_sys::memory::{BufferList, Slice};

/// The frames that fit between a node and a client that does not read.
const WINDOW: usize = 2;

/// Each frame is its head and then its whole payload.
#[derive(Default)]
pub struct Pipe {
    /// The node that it leads to, and the one that has dialled it, unless a client has.
    pub node: usize,
    pub origin: Option<usize>,
    pub up: VecDeque<Vec<u8>>,
    pub down: VecDeque<Vec<u8>>,
    /// Each end still gets the frames that are left.
    pub is_cut: bool,
    /// Until then the node gets nothing, not even the news of a cut.
    pub held_until: Option<Instant>,
    /// Until then it sends nothing.
    pub mute_until: Option<Instant>,
}

pub type SharedPipe = Arc<Mutex<Pipe>>;

/// The connections that wait for one worker.
pub type AcceptQueue = Arc<Mutex<Vec<(SharedPipe, Session)>>>;

fn parse(bytes: &[u8]) -> (Frame<'_>, &[u8]) {
    let frame = Frame::parse(bytes).unwrap().unwrap();
    (frame, &bytes[bytes.len() - frame.payload_len..])
}

pub fn dial(
    config: &HandshakeConfig,
    accept_queue: &AcceptQueue,
    now: Instant,
) -> (Box<dyn ClientConnection>, SharedPipe) {
    let hello = Hello::new(None, [0; 32]);
    let (session, challenge) = Session::begin(config, &hello, ClientInfo::new(Scheme::Tcp, None), now);
    let challenge = Challenge::decode(challenge.as_bytes()).unwrap();
    let proof = Transcript::new(None, &hello, &challenge).proof();
    let pipe = Arc::new(Mutex::new(Pipe { up: [proof.bytes().to_vec()].into(), ..Pipe::default() }));
    accept_queue.lock().push((Arc::clone(&pipe), session));
    (Box::new(SimulatedConnection { pipe: Arc::clone(&pipe), buffers: RequestBuffers::default() }), pipe)
}

struct SimulatedConnection {
    pipe: SharedPipe,
    buffers: RequestBuffers,
}

impl SimulatedConnection {
    fn send(&self, head: &Head, part: Transfer) {
        let mut pipe = self.pipe.lock();
        if !pipe.is_cut {
            pipe.up.push_back(
                Vec::from_iter([head.bytes()].into_iter().chain(self.buffers.payload(part))).concat(),
            );
        }
    }
}

impl ClientConnection for SimulatedConnection {
    fn submit(&mut self, request: Request<'_>, buffers: BufferList) {
        self.buffers.insert(request.id, buffers);
        self.send(&request.encode(), Transfer { id: request.id, offset: 0, len: request.inline_len() });
    }

    fn renew(&mut self, renewal: Renewal) {
        self.send(&renewal.encode(), Transfer { id: renewal.id, offset: 0, len: 0 });
    }

    fn poll(&mut self, deliver: &mut OnReply<'_>) -> Result<bool, ConnectionError> {
        let frames = std::mem::take(&mut self.pipe.lock().down);
        for (frame, payload) in frames.iter().map(|bytes| parse(bytes)) {
            match frame.kind {
                Kind::Reply => {
                    let delivered =
                        self.buffers.deliver(Reply::decode(&frame)?, payload).and_then(&mut *deliver);
                    delivered.expect("the node keeps to the protocol");
                }
                Kind::Pull => {
                    Transfer::decode(&frame).map(|part| self.send(&part.encode(Kind::Data), part))?
                }
                kind => assert_eq!(kind, Kind::Welcome),
            }
        }
        if self.pipe.lock().is_cut { Err(ConnectionError::Closed) } else { Ok(!frames.is_empty()) }
    }

    fn watch<'a>(&'a self, _: &mut Watch<'a>) {
        unreachable!("the simulator never sleeps")
    }

    fn close(self: Box<Self>) -> RequestBuffers {
        self.pipe.lock().is_cut = true;
        self.buffers
    }
}

struct Connection {
    pipe: SharedPipe,
    session: Session,
    /// Each with its payload, and whether it ends a request.
    outgoing: VecDeque<(Head, Option<Slice>, bool)>,
    pulls: VecDeque<Fetch>,
}

pub struct SimulatedTransport {
    config: HandshakeConfig,
    accept_queue: AcceptQueue,
    connections: Slab<Connection>,
}

impl SimulatedTransport {
    pub fn new(config: HandshakeConfig, accept_queue: AcceptQueue) -> Self {
        Self { config, accept_queue, connections: Slab::new() }
    }
}

impl Connection {
    fn receive(
        &mut self,
        bytes: &[u8],
        config: &HandshakeConfig,
        id: ConnectionId,
        sink: &mut dyn Sink,
    ) -> Result<(), ConnectionError> {
        let (frame, payload) = parse(bytes);
        if frame.kind == Kind::Data {
            let mut pull = self.pulls.pop_front().ok_or(Malformed("data that was not asked for"))?;
            pull.into.bytes_mut().copy_from_slice(payload);
            sink.fetched(pull.tag, Some(pull.into));
        } else if let Some(head) = self.session.receive(config, id, &frame, sink)? {
            self.outgoing.push_back((head, None, false));
        }
        Ok(())
    }
}

impl Transport for SimulatedTransport {
    fn poll(&mut self, now: Instant, sink: &mut dyn Sink) -> bool {
        for (pipe, session) in self.accept_queue.lock().drain(..) {
            self.connections.insert(Connection {
                pipe,
                session,
                outgoing: VecDeque::new(),
                pulls: VecDeque::new(),
            });
        }
        let (mut busy, mut ended) = (false, Vec::new());
        for (key, connection) in &mut self.connections {
            let (frames, is_cut) = {
                let mut pipe = connection.pipe.lock();
                if pipe.held_until.is_some_and(|until| now < until) {
                    continue;
                }
                (std::mem::take(&mut pipe.up), pipe.is_cut)
            };
            for bytes in &frames {
                connection
                    .receive(bytes, &self.config, ConnectionId(key), sink)
                    .expect("the client keeps to the protocol");
                connection.session.note_progress(now);
            }
            ended.extend((is_cut && frames.is_empty()).then_some(key));
            busy |= is_cut || !frames.is_empty();
        }
        for Connection { session, pulls, .. } in ended.into_iter().map(|key| self.connections.remove(key)) {
            pulls.into_iter().for_each(|pull| sink.fetched(pull.tag, None));
            session.end(sink);
        }
        busy
    }

    fn send(&mut self, connection: ConnectionId, reply: &Reply<'_>, payload: Option<Slice>, _: Remote) {
        self.connections[connection.0].outgoing.push_back((reply.encode(), payload, !reply.more));
    }

    fn fetch(&mut self, connection: ConnectionId, fetch: Fetch, _: Remote) {
        let pull = fetch.transfer().encode(Kind::Pull);
        self.connections[connection.0].outgoing.push_back((pull, None, false));
        self.connections[connection.0].pulls.push_back(fetch);
    }

    fn flush(&mut self, now: Instant) -> bool {
        let mut busy = false;
        for (_, Connection { pipe, session, outgoing, .. }) in &mut self.connections {
            let mut pipe = pipe.lock();
            while !pipe.is_cut
                && pipe.mute_until.is_none_or(|until| now >= until)
                && pipe.down.len() < WINDOW
                && let Some((head, payload, ends_request)) = outgoing.pop_front()
            {
                pipe.down.push_back([head.bytes(), payload.as_ref().map_or(&[], Slice::bytes)].concat());
                if ends_request {
                    session.reply_sent();
                }
                session.note_progress(now);
                busy = true;
            }
        }
        busy
    }

    fn expire(&mut self, now: Instant, stall_limit: Duration) {
        for (_, Connection { pipe, session, outgoing, pulls }) in &mut self.connections {
            let is_waiting = !outgoing.is_empty() || !pulls.is_empty();
            pipe.lock().is_cut |= session.overdue(now, is_waiting, stall_limit).is_some();
        }
    }

    fn reclaim(&mut self, now: Instant, spill_budget: &mut usize) {
        for (_, Connection { pipe, session, outgoing, pulls }) in &mut self.connections {
            let payloads = outgoing.iter_mut().filter_map(|(_, payload, _)| payload.as_mut());
            let slices = payloads.chain(pulls.iter_mut().map(|pull| &mut pull.into));
            pipe.lock().is_cut |=
                session.pace.reclaim(now, spill_budget, &self.config.quota, slices).is_some();
        }
    }

    fn watch<'a>(&'a self, _: &mut Watch<'a>) -> bool {
        false
    }
}
