//! A guest whose IOMMU addresses 39 bits.

use common::program::Server;
use nvmerail::config::Backend;

use crate::guest::{bind, formatted_site, run_on};
use crate::host_faults::assert_last_words;

#[test]
fn spdk_names_a_narrow_iommu_and_the_backend_that_works_with_it() {
    let site = formatted_site(Backend::Uring, 1, "");
    Server::start(site.folder.path()).stop();
    bind(Backend::Spdk);
    assert_last_words(&run_on(&site, "serve"), &["39 bits", "aw-bits=48", "uring"]);
}
