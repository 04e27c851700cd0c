//! How containers come by their images, and what becomes of those afterwards.

use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use crate::support::docker::{AWAIT_GO, DockerNode, PASSWORD, docker, docker_task, has_image};
use crate::support::jobs::{await_alloc, run_batch_in, task_events};
use crate::support::jobspec::{NO_RETRIES, env_template, job, renamed, task};
use crate::support::until;

const PROMPT_GC: &str = "gc { image_delay = \"1ms\" }";
const NO_RESCHEDULE: &str = "reschedule {\n attempts = 0\n}";

fn auth(password: &str) -> String {
    format!("auth {{\n username = \"ali\"\n password = {password:?}\n}}")
}

#[test]
#[ignore = "needs Docker, busybox-static and docker-registry"]
fn tasks_share_a_pull_and_only_the_pulled_image_is_removed_afterwards() {
    let node = DockerNode::new(PROMPT_GC);
    let (_registry, image) = node.publish();
    let manifests_read = || node.cluster.read("registry.log").matches("/manifests/1 ").count();
    let [pulling, beside] = ["t", "u"].map(|name| docker_task(name, &image, AWAIT_GO, &auth(PASSWORD), ""));
    let before = manifests_read();
    node.cluster
        .run_job(&job("batch", &[NO_RETRIES, &pulling, &beside, &docker_task("local", &node.image, "", "", "")]));
    let alloc = await_alloc(&node.cluster, "running");
    until("it has started", || task_events(&node.cluster, &alloc, "t", "Type").contains(&"Started".into()));
    assert!(task_events(&node.cluster, &alloc, "t", "DisplayMessage").contains(&format!("Pulling the image {image}")));
    node.go(&alloc);
    await_alloc(&node.cluster, "complete");
    assert_eq!(manifests_read(), before + 1);
    until("the pulled image is gone", || !has_image(&image));
    assert!(has_image(&node.image));
}

#[test]
#[ignore = "needs Docker, busybox-static and docker-registry"]
fn a_refusal_of_the_registry_is_not_tried_again() {
    let node = DockerNode::new("");
    let (_registry, image) = node.publish();
    let cases = [(&image, auth("wrong-word")), (&image, String::new()), (&format!("{image}0"), auth(PASSWORD))];
    for (number, (image, config)) in cases.iter().enumerate() {
        let name = format!("j{number}");
        let text = job("batch", &[NO_RESCHEDULE, &docker_task("t", image, "", config, "")]);
        node.cluster.run_job(&renamed(&text, &name));
        let alloc = node.cluster.await_allocs(&name, "failed", 1)[0]["ID"].as_str().unwrap().to_owned();
        let messages = task_events(&node.cluster, &alloc, "t", "DisplayMessage");
        assert!(messages.last().unwrap().contains(&format!("cannot get the image {image}")), "{messages:?}");
        assert!(!messages.concat().contains("restart") && !messages.concat().contains("wrong-word"), "{messages:?}");
    }
}

#[test]
#[ignore = "needs Docker, busybox-static and docker-registry"]
fn a_mistyped_tag_fails_its_deployment_and_stops_nothing() {
    let node = DockerNode::new("");
    let (_registry, image) = node.publish();
    let update = "update {\n min_healthy_time = \"100ms\"\n auto_revert = true\n}";
    let release = |image: &str| {
        node.cluster
            .write("j.hcl", &job("service", &[update, &docker_task("t", image, AWAIT_GO, &auth(PASSWORD), "")]));
        node.cluster.cli(&["job", "run", "j.hcl"])
    };
    release(&image).ok();
    let before = (await_alloc(&node.cluster, "running"), node.containers());

    let mistyped = format!("{image}0");
    let failed = release(&mistyped);
    assert!(failed.code != 0 && failed.text().contains(&mistyped), "{failed:?}");
    let reverted =
        |deployment: &serde_json::Value| deployment["JobVersion"] == 2 && deployment["Status"] == "successful";
    node.cluster.live().await_json("/v1/job/j/deployment", reverted);
    assert_eq!(node.cluster.allocs("j").len(), 1);
    assert_eq!((await_alloc(&node.cluster, "running"), node.containers()), before);
}

#[test]
#[ignore = "needs Docker, busybox-static and docker-registry"]
fn a_prefetched_image_stays_until_its_task_starts() {
    let node = DockerNode::new(PROMPT_GC);
    let (registry, image) = node.publish();
    let slow_to_stop = format!("trap '' TERM; {AWAIT_GO}");
    node.cluster.run_job(&job("service", &[&node.task(&slow_to_stop, "", "kill_timeout = \"10m\"")]));
    let old = await_alloc(&node.cluster, "running");
    node.cluster.run_job(&job("service", &[&docker_task("t", &image, AWAIT_GO, &auth(PASSWORD), "")]));
    await_alloc(&node.cluster, "pending");
    drop(registry);
    node.go(&old);
    await_alloc(&node.cluster, "complete");
    await_alloc(&node.cluster, "running");
}

#[test]
#[ignore = "needs Docker, busybox-static and docker-registry"]
fn an_image_that_a_template_names_is_not_prefetched_by_its_old_name() {
    let node = DockerNode::new("");
    let (registry, image) = node.publish();
    let release = |image: &str, config: &str| {
        let named = format!("meta {{ image = {image:?} }}\n{}", env_template("IMAGE={{ env \"NOMAD_META_image\" }}"));
        let task = docker_task("t", "${IMAGE}", AWAIT_GO, config, &format!("{named}kill_timeout = \"1ms\""));
        node.cluster.write("j.hcl", &job("service", &["update { min_healthy_time = \"100ms\" }", &task]));
        node.cluster.cli(&["job", "run", "j.hcl"]).ok();
    };
    let config = format!("force_pull = true\n{}", auth(PASSWORD));
    release(&image, &config);
    drop(registry);
    let (_registry, other) = node.publish();
    release(&other, &config);
}

#[test]
#[ignore = "needs Docker, busybox-static and docker-registry"]
fn credentials_come_from_the_nodes_file_or_the_helper_that_it_names() {
    let node = DockerNode::new("auth { config = \"@DIR@/config.json\" }");
    let (_registry, image) = node.publish();
    let pull = job("batch", &[NO_RETRIES, &docker_task("t", &image, "", "force_pull = true", "")]);
    node.cluster.run_job(&pull);
    await_alloc(&node.cluster, "complete");

    let helper =
        format!("#!/bin/sh\ncat > @DIR@/asked\necho '{{\"Username\": \"ali\", \"Secret\": \"{PASSWORD}\"}}'\n");
    node.cluster.write("docker-credential-test", &helper);
    std::fs::set_permissions(node.cluster.path("docker-credential-test"), PermissionsExt::from_mode(0o755)).unwrap();
    node.cluster.write("config.json", "\u{feff}{\"credsStore\": \"test\"}\r\n");
    node.cluster.run_job(&renamed(&pull, "k"));
    node.cluster.await_allocs("k", "complete", 1);
    assert_eq!(Some(&*node.cluster.read("asked")), image.split('/').next());
}

#[test]
#[ignore = "needs Docker and busybox-static"]
fn a_pull_that_hangs_is_tried_again_and_does_not_hold_up_a_stop() {
    let node = DockerNode::new("");
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let image = format!("{}/app:1", silent.local_addr().unwrap());
    let hasty = docker_task("t", &image, "", "image_pull_timeout = \"200ms\"", "");
    node.cluster.run_job(&job("service", &[&hasty, &docker_task("patient", &image, "", "", "")]));
    let alloc = await_alloc(&node.cluster, "pending");
    until("it is to restart", || task_events(&node.cluster, &alloc, "t", "Type").contains(&"Restarting".into()));
    assert!(task_events(&node.cluster, &alloc, "t", "DisplayMessage").concat().contains("image_pull_timeout of 0.2s"));
    node.cluster.cli(&["job", "stop", "-detach", "j"]).ok();
    await_alloc(&node.cluster, "complete");
    assert!(task_events(&node.cluster, &alloc, "patient", "DisplayMessage").concat().contains("the task was stopped"));
}

#[test]
#[ignore = "needs Docker and busybox-static"]
fn an_image_is_loaded_from_an_archive() {
    let node = DockerNode::new(PROMPT_GC);
    docker(&["save", "--output", &node.path("image.tar"), &node.image]).ok();
    docker(&["rmi", &node.image]).ok();
    let fetch = task("fetch", "cp @DIR@/image.tar $NOMAD_ALLOC_DIR", "lifecycle { hook = \"prestart\" }");
    node.cluster.run_job(&job(
        "batch",
        &[NO_RETRIES, &fetch, &node.task("echo loaded", "load = \"../../alloc/image.tar\"", "")],
    ));
    assert_eq!(node.logs(&await_alloc(&node.cluster, "complete")), "loaded\n");
    until("the image is gone", || !has_image(&node.image));
}

#[test]
#[ignore = "needs Docker and busybox-static"]
fn an_untrusted_namespace_cannot_have_docker_connect_to_the_nodes_loopback() {
    let node = DockerNode::new("");
    node.cluster.cli(&["namespace", "apply", "shop"]).ok();
    let service = TcpListener::bind("127.0.0.1:0").unwrap();
    let pulling = docker_task("t", &format!("{}/app:1", service.local_addr().unwrap()), "", "", "");
    let (_, events) = run_batch_in(&node.cluster, "shop", &[&pulling]);
    assert!(events.contains("`local_registries`"), "{events}");
    service.set_nonblocking(true).unwrap();
    assert!(service.accept().is_err());
}

#[test]
#[ignore = "needs root, Docker, busybox-static and docker-registry"]
fn an_untrusted_namespace_runs_only_the_operators_images_and_those_that_it_can_pull() {
    let mut node = DockerNode::new("");
    let (_registry, image) = node.publish();
    node.restart_with(&format!("local_registries = [{:?}]", image.split('/').next().unwrap()));
    for namespace in ["shop", "bank"] {
        node.cluster.cli(&["namespace", "apply", namespace]).ok();
    }
    let run = |node: &DockerNode, namespace, image: &str, config: &str| {
        run_batch_in(&node.cluster, namespace, &[&docker_task("t", image, "echo ran", config, "")])
    };
    assert_eq!(run(&node, "shop", &image, &auth(PASSWORD)).0, "ran\n");
    node.cluster.agent("solo").restart();
    node.cluster.node_id("solo");
    assert_eq!(run(&node, "shop", &image, "").0, "ran\n");

    // The test's registry refuses a pull without the password.
    let alias = format!("{}:alias", image.rsplit_once(':').unwrap().0);
    docker(&["tag", &image, &alias]).ok();
    for name in [&image, &alias] {
        let (printed, events) = run(&node, "bank", name, "");
        assert!(printed.is_empty() && events.contains("cannot get the image"), "{events}");
    }
    let operators = format!("{}:operators", image.rsplit_once(':').unwrap().0);
    docker(&["tag", &node.image, &operators]).ok();
    assert_eq!(run(&node, "bank", &operators, "force_pull = true").0, "ran\n");
}
