//! The metrics that only an NVMe drive has.

use common::program::{Server, wait_for};
use common::scrape::{get, values};
use nvmerail::config::Backend;

use crate::guest::formatted_site;

fn assert_smart_is_served(backend: Backend) {
    let site = formatted_site(backend, 1, "metrics = '127.0.0.1:0'");
    let server = Server::start(site.folder.path());
    let metrics = wait_for("both SMART logs", || {
        Some(get(server.status.metrics.unwrap(), "/metrics").1)
            .filter(|text| values(text, "nvmerail_smart_readable") == [1.0; 2])
    });
    // QEMU's drives are always at 323 K.
    assert_eq!(values(&metrics, "nvmerail_smart_temperature_celsius"), [50.0; 2]);
    assert!(values(&metrics, "nvmerail_smart_written_bytes_total").iter().all(|&bytes| bytes > 0.0));
    server.stop();
}

#[test]
fn smart_is_served_through_the_kernel() {
    assert_smart_is_served(Backend::Uring);
}

#[test]
fn smart_is_served_through_spdk() {
    assert_smart_is_served(Backend::Spdk);
}
