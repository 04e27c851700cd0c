//! What a node says of its machine. Every cloud's metadata service here is a server of the test's own.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::Value;

use crate::support::http::serve_canned;
use crate::support::single_with_shop;

/// The attributes of a node with these `options`, and how many requests the metadata services got.
fn attributes(options: &str) -> (Value, usize) {
    let requests = Arc::new(AtomicUsize::new(0));
    let counted = requests.clone();
    let address = serve_canned(move |request| {
        counted.fetch_add(1, Ordering::SeqCst);
        let has = |header: &str| request.to_lowercase().contains(header);
        let value = match request.split([' ', '?']).nth(1).unwrap() {
            "/aws/api/token" if request.starts_with("PUT") => "t0ken",
            "/aws/meta-data/ami-id" if has("x-aws-ec2-metadata-token: t0ken") => "ami-1",
            "/aws/meta-data/placement/availability-zone" => "eu-west-1a",
            "/aws/meta-data/instance-id" => "i-1",
            "/gce/machine-type" if has("metadata-flavor: google") => "projects/1/machineTypes/e2-small",
            "/gce/tags" => "[\"web\"]",
            "/azure/compute/vmId" if has("metadata: true") && has("format=text") => "vm-1",
            "/azure/compute/tags" => "team:shop;tier:1",
            "/do/region" => "ams3\n",
            _ => return ("404 Not Found".into(), String::new()),
        };
        ("200 OK".into(), value.into())
    });
    let urls = ["aws", "gce", "azure", "do"]
        .map(|cloud| (format!("{}_ENV_URL", cloud.to_uppercase()), format!("http://{address}/{cloud}/")));
    let cluster = single_with_shop(options, "", &urls.each_ref().map(|(name, url)| (name.as_str(), url.as_str())));
    let attributes = cluster.live().get(&format!("/v1/node/{}", cluster.node_id("solo")))["Attributes"].take();
    (attributes, requests.load(Ordering::SeqCst))
}

#[test]
fn no_cloud_is_asked_unless_the_settings_name_it() {
    let (attributes, requests) = attributes("");
    assert_eq!((requests, attributes.to_string().contains("platform.")), (0, false));
    assert!(attributes["os.signals"].as_str().unwrap().starts_with("SIGHUP,SIGINT,"));
}

#[test]
fn each_cloud_that_the_settings_name_gives_its_attributes() {
    let (attributes, _) =
        attributes(r#"options { "fingerprint.allowlist" = "env_aws,env_gce,env_azure,env_digitalocean" }"#);
    let of_clouds = attributes.as_object().unwrap().iter().filter(|(name, _)| name.contains("platform."));
    let found: Vec<_> = of_clouds.map(|(name, value)| format!("{name}={}", value.as_str().unwrap())).collect();
    let expected = [
        "platform.aws.ami-id=ami-1",
        "platform.aws.placement.availability-zone=eu-west-1a",
        "platform.azure.tag.team=shop",
        "platform.azure.tag.tier=1",
        "platform.digitalocean.region=ams3",
        "platform.gce.machine-type=e2-small",
        "platform.gce.tag.web=true",
        "unique.platform.aws.instance-id=i-1",
        "unique.platform.azure.id=vm-1",
    ];
    assert_eq!(found, expected);
}
