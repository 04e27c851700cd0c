//! Artifacts, from a web server of the test's own, real `git` and a real S3 server.

use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use serde_json::json;

use crate::support::artifacts::{FileServer, artifact, task_failure, task_output};
use crate::support::daemon::Daemon;
use crate::support::http::{serve_canned, try_request};
use crate::support::jobs::{await_alloc, run_batch_in};
use crate::support::jobspec::{NO_RETRIES, job, task};
use crate::support::secrets::{PLANTED, assert_no_leak};
use crate::support::{Cluster, fresh_ip, single_with_shop, until, until_some};

/// The planted secret, as `${secret.s.word}`.
fn plant(cluster: &Cluster) -> String {
    cluster.cli(&["var", "put", "keys", &format!("word={PLANTED}")]).ok();
    "secret \"s\" {\n provider = \"nomad\"\n path = \"keys\"\n}\n".into()
}

const KIT: &str = "mkdir kit-1; printf '#!/bin/sh\necho ran\n' > kit-1/run; chmod +x kit-1/run; ln -s run kit-1/link; echo noted > note";

#[test]
fn files_and_archives_land_where_the_block_says() {
    let cluster = Cluster::single("");
    let files = FileServer::start(
        &cluster,
        &format!("{KIT}; tar czf kit.tgz kit-1; gzip -k note; md5sum note.gz kit.tgz > sums"),
    );
    let blocks = [
        plant(&cluster),
        files.artifact("kit.tgz//kit-*", &format!("options {{ checksum = \"file:http://{}/sums\" }}", files.address)),
        files.artifact("note.gz", "destination = \"${NOMAD_ALLOC_DIR}\""),
        files.artifact("moved", "mode = \"file\"\n destination = \"local/deep/renamed\""),
        files.artifact("private/note", "destination = \"secrets\"\n headers { X-Key = \"${secret.s.word}\" }"),
    ];
    let printed = task_output(&cluster, "local/link; cat ../alloc/note local/deep/renamed secrets/note", &blocks);
    assert_eq!(printed, "ran\nnoted\nnoted\nnoted\n");
    assert_no_leak(&cluster);
}

#[test]
fn a_download_that_fails_says_why_and_shows_no_credential() {
    let cluster = Cluster::single("artifact { http_max_size = \"1KB\" }");
    let files = FileServer::start(
        &cluster,
        &format!(
            "echo noted > note; cp note note.zip; seq 1000 > big; : > empty.tar; yes {PLANTED} | head -40 > key.tar; cp key.tar key.tgz; truncate -s 9M sums"
        ),
    );
    let secret = plant(&cluster);
    for (path, cause) in [
        ("gone?key=${secret.s.word}", "404"),
        (&format!("note?checksum=sha1:{}", "0".repeat(40)), "its checksum is"),
        ("note.zip", "cannot unpack"),
        ("key.tar", "is not a tar archive"),
        ("key.tgz", "gzip"),
        ("empty.tar", "an empty archive"),
        ("big", "`http_max_size`"),
        (&format!("note?checksum=file:http://{}/sums", files.address), "the limit for a list"),
    ] {
        let message = task_failure(
            &cluster,
            &[secret.clone(), artifact(&format!("http://me:${{secret.s.word}}@{}/{path}", files.address), "")],
        );
        assert!(message.contains(cause) && message.contains(&files.address.to_string()), "{message}");
    }
}

#[test]
fn a_fetch_under_way_is_not_served_and_leaves_nothing_when_the_agent_is_killed() {
    let mut cluster = Cluster::single("");
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let block = artifact(&format!("http://{}/key", silent.local_addr().unwrap()), "destination = \"secrets\"");
    cluster.write("j.hcl", &job("batch", &[NO_RETRIES, &task("t", "true", &block)]));
    cluster.cli(&["job", "run", "-detach", "j.hcl"]).ok();
    let alloc = await_alloc(&cluster, "pending");
    let root = cluster.path(&format!("solo/data/alloc/{alloc}"));
    let staging_dirs = || -> Vec<_> {
        let names = std::fs::read_dir(&root).into_iter().flatten().flatten().map(|entry| entry.file_name());
        names.filter_map(|name| name.into_string().ok()).filter(|name| name.starts_with(".artifact")).collect()
    };
    let first = until_some("the fetch begins", || {
        staging_dirs().pop().filter(|staging| root.join(staging).join("tree").exists())
    });
    std::fs::write(root.join(&first).join("download"), PLANTED).unwrap();
    let served = cluster.cli(&["alloc", "fs", &alloc, &format!("{first}/download")]).text();
    assert!(served.contains("not served"), "{served}");
    // Only an agent that may mount keeps secrets off the disk.
    let is_in_memory = |path: &str| root.join(path).metadata().unwrap().dev() != root.metadata().unwrap().dev();
    assert_eq!(is_in_memory(&first), is_in_memory("t/secrets"));

    cluster.agent("solo").restart();
    until("only the new fetch has a folder", || matches!(&staging_dirs()[..], [only] if *only != first));
    cluster.cli(&["job", "stop", "j"]).ok();
    until("it has none", || staging_dirs().is_empty());
}

#[test]
#[ignore = "needs bzip2, xz, zstd and zip"]
fn every_kind_of_archive_is_unpacked_whole() {
    let cluster = Cluster::single("");
    let pack = "tar cf k.tar kit-1; zip -qry k.zip kit-1; split -b 700 k.tar part
        for tool in bzip2:bz2 xz:xz zstd:zst; do for part in part*; do ${tool%:*} < $part; done > k.tar.${tool#*:}; done";
    let files = FileServer::start(&cluster, &format!("{KIT}; {pack}"));
    let names = ["k.tar", "k.zip", "k.tar.bz2", "k.tar.xz", "k.tar.zst"];
    let blocks = names.map(|name| files.artifact(name, &format!("destination = \"local/{name}\"")));
    assert_eq!(task_output(&cluster, "for it in local/*/kit-1/link; do $it; done", &blocks), "ran\n".repeat(5));
}

#[test]
fn a_clone_is_stopped_once_it_is_over_the_limit_on_size() {
    let mut cluster = Cluster::single("artifact { decompression_size_limit = \"1MB\" }");
    std::fs::create_dir(cluster.path("bin")).unwrap();
    cluster.write("bin/git", "#!/bin/sh\nmkdir .git; head -c 2000000 /dev/zero > .git/pack; exec sleep 8751\n");
    std::fs::set_permissions(cluster.path("bin/git"), std::fs::Permissions::from_mode(0o755)).unwrap();
    let path = format!("{}:/usr/bin:/bin", cluster.path("bin").display());
    cluster.agent("solo").kill();
    cluster.agent("solo").env.push(("PATH".into(), path));
    cluster.agent("solo").start();
    cluster.leader();
    let files = FileServer::start(&cluster, "true");
    let message = task_failure(&cluster, &[artifact(&format!("git::http://{}/repo", files.address), "")]);
    assert!(message.contains("bytes, the node's `decompression_size_limit`"), "{message}");
    until("git is killed", || cluster.processes("8751").is_empty());
}

#[test]
#[ignore = "needs git"]
fn a_repository_is_cloned_at_its_ref_with_its_submodules() {
    let mut cluster = Cluster::single("");
    cluster.agent("solo").kill();
    cluster.agent("solo").env.push(("PATH".into(), std::env::var("PATH").unwrap()));
    cluster.agent("solo").start();
    cluster.leader();
    let script = "git config --global user.name t; git config --global user.email t@a.test
        save() { echo $2 > $1/file; git -C $1 add .; git -C $1 commit -qm $2; git -C $1 tag $2; git -C $1 update-server-info; }
        git init -q lib; save lib inner; git init -q app; git clone -q lib app/lib
        git -C app submodule -q add http://$SITE/lib/.git lib; save app one; save app two";
    let files = FileServer::start(&cluster, script);
    let secret = plant(&cluster);
    let source = |path: &str| format!("git::http://me:${{secret.s.word}}@{}/{path}/.git", files.address);
    let message = task_failure(&cluster, &[secret.clone(), artifact(&source("gone"), "")]);
    assert!(message.contains("git says") && message.contains("not found"), "{message}");
    let blocks =
        [secret, artifact(&source("app"), ""), artifact(&(source("app") + "?ref=one"), "destination = \"old\"")];
    let script = "cat local/file old/file old/lib/file; ! grep -q me: local/.git/config";
    assert_eq!(task_output(&cluster, script, &blocks), "two\none\ninner\n");
}

#[test]
#[ignore = "needs SeaweedFS"]
fn objects_and_directories_come_from_s3_with_the_jobs_keys() {
    let cluster = Cluster::single("");
    let ip = fresh_ip();
    let keys = json!([{"accessKey": "reader", "secretKey": PLANTED}]);
    cluster.write(
        "s3.json",
        &json!({"identities": [{"name": "r", "credentials": keys, "actions": ["Read", "List"]}]}).to_string(),
    );
    let dir = cluster.path("weed");
    let config = cluster.path("s3.json");
    std::fs::create_dir(&dir).unwrap();
    let addresses =
        ["-ip", &ip, "-ip.bind", &ip, "-dir", dir.to_str().unwrap(), "-s3.config", config.to_str().unwrap()];
    let sockets = ["filer", "s3"].map(|part| format!("-{part}.localSocket={}/{part}.sock", dir.display()));
    let flags = [
        "-alsologtostderr=false",
        "-stderrthreshold=ERROR",
        "-logdir",
        addresses[5],
        "server",
        "-s3",
        "-master.telemetry=false",
        "-master.raftHashicorp",
        &sockets[0],
        &sockets[1],
    ];
    let _server = Daemon::start("weed", &[&flags[..], &addresses].concat());
    for (key, text) in [("a%20b+c.txt", "one\n"), ("site/x%26y", "two\n"), ("site/deep/z", "three\n")] {
        let url = format!("http://{ip}:8888/buckets/store/{key}");
        until("it is stored", || try_request("PUT", &url, ("Content-Type", "text/plain"), text).is_some());
    }
    until("S3 listens", || TcpStream::connect((&*ip, 8333)).is_ok());
    let secret = plant(&cluster);
    let source = |key: &str| format!("s3::http://{ip}:8333/store/{key}");
    let message = task_failure(&cluster, &[artifact(&source("site/deep/z"), "")]);
    assert!(message.contains("403") && message.contains("has keys"), "{message}");
    let keys = "options {\n aws_access_key_id = \"reader\"\n aws_access_key_secret = \"${secret.s.word}\"\n}";
    let blocks = [secret, artifact(&source("a b+c.txt"), keys), artifact(&source("site"), keys)];
    assert_eq!(task_output(&cluster, "cd local; cat 'a b+c.txt' 'x&y' deep/z", &blocks), "one\ntwo\nthree\n");
    assert_no_leak(&cluster);
}

#[test]
fn the_agents_netrc_serves_only_a_trusted_job() {
    let address = serve_canned(|request| {
        let is_known = request.contains("Authorization: Basic bWU6d29yZA==");
        ("200 OK".into(), if is_known { "member" } else { "guest" }.into())
    });
    let cluster = single_with_shop("", "", &[]);
    cluster.write("solo/.netrc", "machine 127.0.0.1 login me password word\n");
    let fetch = task("t", "cat local/who", &artifact(&format!("http://{address}/who"), ""));
    assert_eq!(run_batch_in(&cluster, "default", &[&fetch]).0, "member");
    assert_eq!(run_batch_in(&cluster, "shop", &[&fetch]).0, "guest");
}
