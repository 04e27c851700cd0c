//! How containers come by their images, and what becomes of those afterwards.

use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use crate::support::docker::{AWAIT_GO, DockerNode, PASSWORD, docker, docker_task, has_image};
use crate::support::jobs::{await_alloc, task_events};
use crate::support::jobspec::{NO_RETRIES, job, task};
use crate::support::until;

const PROMPT_GC: &str = "gc { image_delay = \"1ms\" }";
const NO_RESCHEDULE: &str = "reschedule {\n attempts = 0\n}";

fn auth(password: &str) -> String {
    format!("auth {{\n username = \"ali\"\n password = {password:?}\n}}")
}

#[test]
#[ignore = "needs Docker, busybox-static and docker-registry"]
fn tasks_share_a_pull_and_only_the_pulled_image_is_removed_afterwards() {
    let rig = DockerNode::new(PROMPT_GC);
    let (_registry, image) = rig.publish();
    let manifests_read = || rig.cluster.read("registry.log").matches("/manifests/1 ").count();
    let [pulling, beside] = ["t", "u"].map(|name| docker_task(name, &image, AWAIT_GO, &auth(PASSWORD), ""));
    let before = manifests_read();
    rig.cluster.run_job(&job("batch", &[NO_RETRIES, &pulling, &beside, &docker_task("local", &rig.image, "", "", "")]));
    let alloc = await_alloc(&rig.cluster, "running");
    until("it has started", || task_events(&rig.cluster, &alloc, "t", "Type").contains(&"Started".into()));
    assert!(task_events(&rig.cluster, &alloc, "t", "DisplayMessage").contains(&format!("Pulling the image {image}")));
    rig.go(&alloc);
    await_alloc(&rig.cluster, "complete");
    assert_eq!(manifests_read(), before + 1);
    until("the pulled image is gone", || !has_image(&image));
    assert!(has_image(&rig.image));
}

#[test]
#[ignore = "needs Docker, busybox-static and docker-registry"]
fn a_refusal_of_the_registry_is_not_tried_again() {
    let rig = DockerNode::new("");
    let (_registry, image) = rig.publish();
    let cases = [(&image, auth("wrong-word")), (&image, String::new()), (&format!("{image}0"), auth(PASSWORD))];
    for (number, (image, config)) in cases.iter().enumerate() {
        let name = format!("j{number}");
        let text = job("batch", &[NO_RESCHEDULE, &docker_task("t", image, "", config, "")]);
        rig.cluster.run_job(&text.replacen("\"j\"", &format!("{name:?}"), 1));
        let alloc = rig.cluster.await_allocs(&name, "failed", 1)[0]["ID"].as_str().unwrap().to_owned();
        let told = task_events(&rig.cluster, &alloc, "t", "DisplayMessage");
        assert!(told.last().unwrap().contains(&format!("cannot get the image {image}")), "{told:?}");
        assert!(!told.concat().contains("restart") && !told.concat().contains("wrong-word"), "{told:?}");
    }
}

#[test]
#[ignore = "needs Docker, busybox-static and docker-registry"]
fn credentials_come_from_the_nodes_file_or_the_helper_that_it_names() {
    let rig = DockerNode::new("auth { config = \"@DIR@/config.json\" }");
    let (_registry, image) = rig.publish();
    let pull = job("batch", &[NO_RETRIES, &docker_task("t", &image, "", "force_pull = true", "")]);
    rig.cluster.run_job(&pull);
    await_alloc(&rig.cluster, "complete");

    let helper =
        format!("#!/bin/sh\ncat > @DIR@/asked\necho '{{\"Username\": \"ali\", \"Secret\": \"{PASSWORD}\"}}'\n");
    rig.cluster.write("docker-credential-test", &helper);
    std::fs::set_permissions(rig.cluster.path("docker-credential-test"), PermissionsExt::from_mode(0o755)).unwrap();
    rig.cluster.write("config.json", "\u{feff}{\"credsStore\": \"test\"}\r\n");
    rig.cluster.run_job(&pull.replacen("\"j\"", "\"k\"", 1));
    rig.cluster.await_allocs("k", "complete", 1);
    assert_eq!(Some(&*rig.cluster.read("asked")), image.split('/').next());
}

#[test]
#[ignore = "needs Docker and busybox-static"]
fn a_pull_that_hangs_is_tried_again_and_does_not_hold_up_a_stop() {
    let rig = DockerNode::new("");
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let image = format!("{}/app:1", silent.local_addr().unwrap());
    let hasty = docker_task("t", &image, "", "image_pull_timeout = \"200ms\"", "");
    rig.cluster.run_job(&job("service", &[&hasty, &docker_task("patient", &image, "", "", "")]));
    let alloc = await_alloc(&rig.cluster, "pending");
    until("it is to restart", || task_events(&rig.cluster, &alloc, "t", "Type").contains(&"Restarting".into()));
    assert!(task_events(&rig.cluster, &alloc, "t", "DisplayMessage").concat().contains("image_pull_timeout of 0.2s"));
    rig.cluster.cli(&["job", "stop", "-detach", "j"]).ok();
    await_alloc(&rig.cluster, "complete");
    assert!(task_events(&rig.cluster, &alloc, "patient", "DisplayMessage").concat().contains("the task was stopped"));
}

#[test]
#[ignore = "needs Docker and busybox-static"]
fn an_image_is_loaded_from_an_archive() {
    let rig = DockerNode::new(PROMPT_GC);
    docker(&["save", "--output", &rig.path("image.tar"), &rig.image]).ok();
    docker(&["rmi", &rig.image]).ok();
    let fetch = task("fetch", "cp @DIR@/image.tar $NOMAD_ALLOC_DIR", "lifecycle { hook = \"prestart\" }");
    rig.cluster.run_job(&job(
        "batch",
        &[NO_RETRIES, &fetch, &rig.task("echo loaded", "load = \"../../alloc/image.tar\"", "")],
    ));
    assert_eq!(rig.logs(&await_alloc(&rig.cluster, "complete")), "loaded\n");
    until("the image is gone", || !has_image(&rig.image));
}
