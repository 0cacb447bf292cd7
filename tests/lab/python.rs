//! The Python package, which `scripts/test` has installed.

use std::process::Command;

use common::fixture::{Site, scaffold};
use common::program::run;

use crate::guest::RDMA;

#[test]
fn a_numpy_array_moves_over_rdma_and_a_forked_child_does_its_parent_no_harm() {
    let mut site = Site::new(&scaffold().listen([RDMA.parse().unwrap()]));
    let (root, token) = (env!("CARGO_MANIFEST_DIR"), site.folder.path().join("token"));
    std::fs::write(&token, "lab").unwrap();
    site.config.token_file = Some(token);
    let (node, _) = site.start();
    let mut python = Command::new(format!("{root}/target/python/bin/python"));
    python.args([format!("{root}/python/tests/over_rdma.py"), node.addresses()[0].to_string()]);
    run(python.current_dir(site.folder.path())).succeeded();
}
