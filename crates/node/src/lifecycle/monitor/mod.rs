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
use super::control::{Control, spawn, spawn_periodic};
use super::error::Cause;
use super::status::StatusReporter;
use nvmerail_device::Drives;
use nvmerail_proto::config::Address;
use nvmerail_proto::stats::{ListenerDown, ShardStatus};
use nvmerail_server::{Binding, Listener};

/// A worker whose loop has not turned for this long is stuck.
const SILENCE_LIMIT: Duration = Duration::from_secs(5);

/// It answers from before the recovery until it is dropped.
pub(super) struct Monitor {
    pub address: SocketAddr,
    endpoints: Arc<Endpoints>,
    /// Not the node's, so that it outlasts the workers.
    control: Arc<Control>,
    thread: Option<JoinHandle<()>>,
}

/// Why `/health` or `/ready` answers 503.
#[derive(Debug, thiserror::Error)]
enum Unavailable {
    #[error("a worker has made no progress for {0} s")]
    Stuck(u64),
    #[error("stopping")]
    Stopping,
    #[error("recovering")]
    Recovering,
    #[error("{0}")]
    NoSlot(String),
    #[error("every drive has failed")]
    NoDrive,
    #[error("{0}")]
    ListenersDown(String),
}

#[derive(Default)]
struct Endpoints {
    node: Arc<Control>,
    /// Set once the node has recovered.
    reporter: OnceLock<Arc<StatusReporter>>,
    smart: SmartLogs,
}

impl Monitor {
    pub fn start(binding: &Binding, node: &Arc<Control>) -> Result<Self, Cause> {
        let listener = Listener::bind(binding)?;
        let address = listener.local;
        let endpoints = Arc::new(Endpoints { node: Arc::clone(node), ..Endpoints::default() });
        let (control, served) = (Arc::<Control>::default(), Arc::clone(&endpoints));
        let waker = control.new_waker()?;
        let thread = spawn("metrics".to_owned(), &control, move |control| {
            let _stops_the_node = served.node.stop_on_drop();
            http::serve(listener, &waker, || control.is_stopping(), |path| served.get(path));
        })?;
        Ok(Self { address, endpoints, control, thread: Some(thread) })
    }

    /// Takes the drives of each shard. Returns the thread that reads their SMART logs.
    pub fn open(
        &self,
        reporter: Arc<StatusReporter>,
        shards: Vec<Weak<Drives>>,
    ) -> Result<JoinHandle<()>, Cause> {
        self.endpoints.reporter.get_or_init(|| reporter);
        let endpoints = Arc::clone(&self.endpoints);
        spawn_periodic("smart", &self.endpoints.node, smart::INTERVAL, move || {
            endpoints.smart.refresh(&shards)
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

impl Endpoints {
    fn get(&self, path: &str) -> Response {
        let verdict = |outcome: Result<String, Unavailable>| match outcome {
            Ok(state) => Response::text(200, &state),
            Err(why) => Response::text(503, &why.to_string()),
        };
        match path {
            "/metrics" => {
                let serving = self.serving().map(|reporter| (reporter, &self.smart));
                Response::metrics(metrics::render(self.health().is_ok(), self.readiness().is_ok(), serving))
            }
            "/health" | "/healthz" => verdict(self.health()),
            "/ready" | "/readyz" => verdict(self.readiness()),
            _ => Response::text(404, "there are /metrics, /health and /ready"),
        }
    }

    /// `None` during recovery and shutdown.
    fn serving(&self) -> Option<&StatusReporter> {
        self.reporter.get().filter(|_| !self.node.is_stopping()).map(Arc::as_ref)
    }

    /// Only what a restart would cure counts against it.
    fn health(&self) -> Result<String, Unavailable> {
        let silence = self.serving().and_then(StatusReporter::oldest_tick).map(|tick| tick.elapsed());
        match silence.filter(|silence| *silence > SILENCE_LIMIT) {
            Some(silence) => Err(Unavailable::Stuck(silence.as_secs())),
            None => Ok("ok".to_owned()),
        }
    }

    fn readiness(&self) -> Result<String, Unavailable> {
        if self.node.is_stopping() {
            return Err(Unavailable::Stopping);
        }
        let reporter = self.reporter.get().ok_or(Unavailable::Recovering)?;
        let status = reporter.status();
        let serves_nothing = reporter
            .shards()
            .iter()
            .map(|state| state.routing())
            .all(|own| own.is_minority || own.served.is_empty());
        self.health()?;
        let describe = |down: &ListenerDown| format!("listener {} is down: {}", down.address, down.error);
        let down = status.listeners_down().map(describe).collect::<Vec<_>>().join(". ");
        match status.shards[0].error.as_ref().filter(|_| serves_nothing) {
            Some(reason) => Err(Unavailable::NoSlot(reason.clone())),
            None if !status.drives().any(|drive| drive.error.is_none()) => Err(Unavailable::NoDrive),
            None if status.shards.iter().any(has_lost_a_transport) => Err(Unavailable::ListenersDown(down)),
            None if !down.is_empty() => Ok(format!("degraded: {down}")),
            None => Ok(if status.degraded { "degraded" } else { "ready" }.to_owned()),
        }
    }
}

/// A client keeps to one transport, so it then reaches none of the shard's keys.
fn has_lost_a_transport(shard: &ShardStatus) -> bool {
    shard.listeners_down.iter().any(|down| {
        let can_replace = |other: &Address| {
            other.scheme() == down.address.scheme()
                && (!other.is_loopback() || down.address.is_loopback())
                && shard.listener_error(other).is_none()
        };
        !shard.listen.iter().any(can_replace)
    })
}
