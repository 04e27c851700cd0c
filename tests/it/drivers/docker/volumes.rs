//! What a name in a container's `volumes` means.

use crate::support::docker::{DockerNode, docker};
use crate::support::jobspec::{NO_RETRIES, job};

/// Removes a named volume, once the `DockerNode` has removed the containers that use it.
struct Volume(String);

impl Drop for Volume {
    fn drop(&mut self) {
        docker(&["volume", "rm", "--force", &self.0]);
    }
}

#[test]
#[ignore = "needs Docker and busybox-static"]
fn a_bare_name_is_refused_and_both_spellings_that_are_offered_work() {
    let volume = Volume(format!("drover-test-{:x}", fastrand::u64(..)));
    let name = &volume.0;
    let node = DockerNode::new("volumes { enabled = true }");
    let submit = |word: &str, config: &str| {
        let task = node.task(&format!("echo {word} >> /data/book; cat /data/book"), config, "");
        node.cluster.write("j.hcl", &job("batch", &[NO_RETRIES, &task]));
        node.cluster.cli(&["job", "run", "-wait", "j.hcl"])
    };
    let book = |word: &str, config: &str| {
        submit(word, config).ok();
        let newest = node.cluster.allocs("j").into_iter().max_by_key(|alloc| alloc["CreateIndex"].as_u64()).unwrap();
        node.logs(newest["ID"].as_str().unwrap())
    };
    let bare = format!("volumes = [\"{name}:/data\"]");
    let driver = "volume_driver = \"local\"";
    let dir = format!("\"./{name}:/data\"");
    let refusal = submit("a", &bare);
    assert!(refusal.code == 1 && refusal.stderr.contains(driver) && refusal.stderr.contains(&dir), "{refusal:?}");

    let named = format!("{bare}\n{driver}");
    assert_eq!([book("a", &named), book("b", &named)], ["a\n", "a\nb\n"]);
    assert_eq!(book("c", &format!("volumes = [{dir}]")), "c\n");
}
