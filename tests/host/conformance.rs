//! The two suites, on files and loopback. The lab runs them on NVMe drives and RDMA.

use common::fixture::{Site, scaffold};
use common::{backend_suite, transport_suite};
use nvmerail::config::{Backend, Switch};

fn check_backend(backend: Backend, fixed_buffers: Switch) -> String {
    let mut site = Site::new(&scaffold());
    site.config.backend = backend;
    site.config.uring.fixed_buffers = fixed_buffers;
    backend_suite::check(&site.config, backend)
}

/// An ordinary user's memlock limit may rule fixed buffers out here. In the lab they are required.
#[test]
fn uring_conforms() {
    check_backend(Backend::Uring, Switch::Auto);
}

#[test]
fn uring_without_fixed_buffers_conforms() {
    assert_eq!(check_backend(Backend::Uring, Switch::Off), "plain READ and WRITE");
}

#[test]
fn uring_on_unregistered_files_and_with_sqpoll_conforms() {
    let mut site = Site::new(&scaffold());
    site.config.uring.fixed_files = Switch::Off;
    assert!(backend_suite::check(&site.config, Backend::Uring).ends_with("on unregistered files"));
    site.config.uring.sqpoll = true;
    assert!(backend_suite::check(&site.config, Backend::Uring).ends_with("files with SQPOLL"));
}

#[test]
fn sync_conforms() {
    assert_eq!(check_backend(Backend::Sync, Switch::Auto), "pread and pwrite");
}

#[test]
fn tcp_conforms() {
    transport_suite::check("tcp://127.0.0.1:0");
}
