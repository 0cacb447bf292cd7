//! A cluster that the release with disk format 1 wrote, under a map file. Its images never change.

use std::fs::{self, File};
use std::io;

use common::cluster::{Cluster, NAMES};
use common::fixture::{assert_stored, numbered};
use common::program::{nvmerail, run};
use flate2::read::GzDecoder;
use nvmerail::client::Options;

#[test]
fn the_steps_of_the_changelog_keep_every_key() {
    let (mut cluster, keys) = (Cluster::on_loopback(3, 1, false), numbered("k", 200));
    cluster.etcd.lose_everything();
    let (mut map, table) = (String::new(), format!("etcd = [{:?}]", cluster.etcd.url));
    for (node, slots) in ["0-8191", "8192-16383"].into_iter().enumerate() {
        let (name, folder) = (NAMES[node], cluster.folder_of(node));
        let image =
            File::open(format!("{}/tests/data/format-1-{name}.img.gz", env!("CARGO_MANIFEST_DIR"))).unwrap();
        io::copy(&mut GzDecoder::new(image), &mut File::create(folder.join("drive-00.img")).unwrap())
            .unwrap();
        map +=
            &format!("[[shard]]\nnode = '{name}'\naddresses = {:?}\nslots = '{slots}'\n", cluster.urls[node]);
        cluster.edit_config(node, |text| {
            text.replace(", \"drive-01.img\"", "").replace(&table, "map = '../cluster.toml'")
        });
        run(&mut nvmerail(&folder, &["serve", "-c", "node.toml"]))
            .failed(2, &["cluster init --etcd URL --from", "cluster.toml"]);
        cluster.edit_config(node, |text| text.replace("map = '../cluster.toml'", &table));
    }
    fs::write(cluster.folder.path().join("cluster.toml"), map).unwrap();

    let serve = || run(&mut nvmerail(&cluster.folder_of(0), &["serve", "-c", "node.toml"]));
    cluster.operate(&["init"]).succeeded();
    serve().failed(1, &["cluster init --from"]);
    cluster.operate(&["init", "--from", "cluster.toml"]).succeeded();
    cluster.edit_config(0, |text| text.replace("\"ash\"", "'oak'"));
    serve().failed(1, &["no node oak", "slots of ash"]);
    cluster.edit_config(0, |text| text.replace("'oak'", "'ash'"));
    (0..3).for_each(|node| cluster.start(node));
    cluster.operate(&["init", "--from", "cluster.toml"]).failed(1, &["already"]);
    let mut client = cluster.client(Options::new());
    assert_stored(&mut client, &keys);
    cluster.operate(&["rebalance"]).succeeded();
    cluster.operate(&["drain", "ash"]).succeeded();
    assert_stored(&mut client, &keys);
    assert_eq!(client.list("").count(), keys.len());
}
