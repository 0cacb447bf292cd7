//! A listener's thread: it accepts, and tells the log and the status when it goes down or comes back.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::control::{Control, spawn};
use super::error::Cause;
use super::status::StatusReporter;
use nvmerail_proto::config::{Address, Scheme};
use nvmerail_proto::os_error::check_descriptors;
use nvmerail_server::Acceptor;
use nvmerail_sys::host::topology::Topology;
use nvmerail_sys::host::wake::Watch;
use nvmerail_sys::host::{nic, port};

const TICK: Duration = Duration::from_millis(500);
/// Asking the kernel for its interfaces is too slow to do for each client.
const NETWORK_CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub(super) fn spawn_acceptor(
    address: Address,
    mut acceptor: Box<dyn Acceptor>,
    reporter: Arc<StatusReporter>,
    control: &Arc<Control>,
) -> Result<JoinHandle<()>, Cause> {
    let waker = control.new_waker()?;
    spawn(format!("accept-{}", address.scheme()), control, move |control| {
        let (mut next_network_check, mut network_fault, mut reported) = (Instant::now(), None, None);
        loop {
            waker.prepare();
            if control.is_stopping() {
                return;
            }
            let now = Instant::now();
            acceptor.accept();
            if now >= next_network_check {
                network_fault = check_network(&address, &*acceptor);
                next_network_check = now + NETWORK_CHECK_INTERVAL;
            }
            let fault = acceptor.fault().or_else(|| network_fault.clone());
            if fault != reported {
                match &fault {
                    Some(why) => tracing::error!("listener {address} is down: {why}"),
                    None => tracing::warn!("listening on {address} again"),
                }
                reporter.set_listener_fault(&address, fault.clone());
                reported = fault;
            }
            let mut watch = Watch::default();
            acceptor.watch(&mut watch);
            waker.sleep(watch, TICK);
        }
    })
}

fn check_network(address: &Address, acceptor: &dyn Acceptor) -> Option<String> {
    if address.scheme() != Scheme::Rdma || !address.is_wildcard() {
        return nic::why_unreachable(acceptor.local());
    }
    let is_down = !port::is_any_rdma_port_up(&Topology::of_this_machine()) && check_descriptors().is_ok();
    is_down.then(|| "no RDMA NIC is up; check `rdma link`".to_owned())
}
