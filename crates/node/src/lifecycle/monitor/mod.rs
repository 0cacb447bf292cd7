//! Metrics, health and readiness over HTTP. It has threads of its own, and only reads what workers count.

mod http;
mod metrics;
mod sheet;
mod smart;

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use self::http::Response;
use self::smart::SmartLogs;
use super::control::{Control, spawn};
use super::error::Cause;
use super::report::Facts;
use nvmerail_device::Drives;
use nvmerail_proto::config::Address;
use nvmerail_proto::stats::{ListenerDown, ShardStatus};
use nvmerail_server::{Binding, Listener};

/// A worker whose loop has not turned for this long is stuck.
const SILENCE_LIMIT: Duration = Duration::from_secs(5);

/// It answers from before the recovery until it is dropped.
pub(super) struct Monitor {
    pub address: SocketAddr,
    pages: Arc<Pages>,
    /// Not the node's, so that it outlasts the workers.
    control: Arc<Control>,
    thread: Option<JoinHandle<()>>,
}

struct Pages {
    node: Arc<Control>,
    /// Set once the node has recovered.
    facts: OnceLock<Arc<Facts>>,
    smart: SmartLogs,
}

impl Monitor {
    pub fn start(binding: &Binding, node: &Arc<Control>) -> Result<Self, Cause> {
        let listener = Listener::bind(binding)?;
        let bound = listener.local;
        let pages =
            Arc::new(Pages { node: Arc::clone(node), facts: OnceLock::new(), smart: SmartLogs::default() });
        let (control, served) = (Arc::<Control>::default(), Arc::clone(&pages));
        let waker = control.new_waker()?;
        let thread = spawn("metrics".to_owned(), &control, move |control| {
            let _stops_the_node = served.node.stop_on_drop();
            http::serve(listener, &waker, || control.is_stopping(), |path| served.get(path));
        })?;
        Ok(Self { address: bound, pages, control, thread: Some(thread) })
    }

    /// Takes the drives of each shard. Returns the thread that reads their SMART logs.
    pub fn open(&self, facts: Arc<Facts>, shards: Vec<Weak<Drives>>) -> Result<JoinHandle<()>, Cause> {
        self.pages.facts.get_or_init(|| facts);
        let (pages, waker) = (Arc::clone(&self.pages), self.pages.node.new_waker()?);
        spawn("smart".to_owned(), &self.pages.node, move |control| {
            control.repeat(&waker, smart::INTERVAL, || pages.smart.refresh(&shards));
        })
    }

    /// Returns whether its thread had panicked.
    pub fn stop(&mut self) -> bool {
        self.control.stop();
        self.thread.take().is_some_and(|thread| thread.join().is_err())
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Pages {
    fn get(&self, path: &str) -> Response {
        let verdict = |outcome: Result<String, String>| match outcome {
            Ok(state) => Response::text(200, &state),
            Err(why) => Response::text(503, &why),
        };
        match path {
            "/metrics" => {
                let (is_healthy, is_ready) = (self.health().is_ok(), self.readiness().is_ok());
                let facts = self.facts.get().filter(|_| !self.node.is_stopping());
                Response::metrics(metrics::render(
                    is_healthy,
                    is_ready,
                    facts.map(|facts| (&**facts, &self.smart)),
                ))
            }
            "/health" | "/healthz" => verdict(self.health()),
            "/ready" | "/readyz" => verdict(self.readiness()),
            _ => Response::text(404, "there are /metrics, /health and /ready"),
        }
    }

    /// Only what a restart would cure counts against it.
    fn health(&self) -> Result<String, String> {
        let silence =
            self.facts.get().filter(|_| !self.node.is_stopping()).and_then(|facts| facts.oldest_tick());
        match silence.map(|tick| tick.elapsed()).filter(|silence| *silence > SILENCE_LIMIT) {
            Some(silence) => Err(format!("a worker has made no progress for {} s", silence.as_secs())),
            None => Ok("ok".to_owned()),
        }
    }

    fn readiness(&self) -> Result<String, String> {
        if self.node.is_stopping() {
            return Err("stopping".to_owned());
        }
        let status = self.facts.get().ok_or("recovering")?.status();
        self.health()?;
        let describe = |down: &ListenerDown| format!("listener {} is down: {}", down.address, down.error);
        let down = status.listeners_down().map(describe).collect::<Vec<_>>().join(". ");
        match &status.halted {
            Some(reason) => Err(format!("halted: {reason}")),
            None if !status.drives().any(|drive| drive.error.is_none()) => {
                Err("every drive has failed".to_owned())
            }
            None if status.shards.iter().any(has_lost_a_transport) => Err(down),
            None if !down.is_empty() => Ok(format!("degraded: {down}")),
            None => Ok(if status.degraded { "degraded" } else { "ready" }.to_owned()),
        }
    }
}

/// A client keeps to one transport, so it then reaches none of the shard's keys.
fn has_lost_a_transport(shard: &ShardStatus) -> bool {
    shard.listeners_down.iter().any(|down| {
        let stands_in = |other: &Address| {
            other.scheme() == down.address.scheme()
                && (!other.is_loopback() || down.address.is_loopback())
                && shard.listener_error(other).is_none()
        };
        !shard.listen.iter().any(stands_in)
    })
}
