//! Fixtures for containers: the machine's Docker, images made from busybox, and a registry on loopback.

use std::fs::{self, File};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};

use super::{Cluster, NO_ACL, Output, client_block, fresh_ip, server_block, until};

pub(crate) const SOCKET: &str = "/var/run/docker.sock";
/// A container that waits like this can be let go with [`DockerNode::go`].
pub(crate) const AWAIT_GO: &str = "until [ -e /alloc/go ]; do sleep 0.05; done";
pub(crate) const PASSWORD: &str = "open sesame";
/// The user `ali`, with that password.
const HTPASSWD: &str = "ali:$2b$04$wbuov35im9rzKGswo1xtuOfSpBvOVkFwcALCVSQGYvof1dNljQFVK";

pub(crate) fn docker(args: &[&str]) -> Output {
    Output::of(Command::new("docker").arg(format!("--host=unix://{SOCKET}")).args(args))
}

pub(crate) fn has_image(name: &str) -> bool {
    docker(&["image", "inspect", name]).code == 0
}

/// One agent and one image. Dropping it removes the containers and images of both.
pub(crate) struct DockerNode {
    pub(crate) cluster: Cluster,
    pub(crate) image: String,
    pub(crate) node_id: String,
    /// Part of the name of every image of this test.
    image_prefix: String,
}

impl DockerNode {
    /// `plugin` goes inside the `config` of the agent's `plugin "docker"`, with `@DIR@` for the cluster's directory.
    pub(crate) fn new(plugin: &str) -> Self {
        let mut cluster = Cluster::new();
        let plugin = format!("plugin \"docker\" {{\n config {{\n{plugin}\n}}\n}}\n");
        let plugin = plugin.replace("@DIR@", cluster.path("").to_str().unwrap());
        let path = format!("{}:/usr/sbin:/usr/bin:/sbin:/bin", cluster.path("").display());
        let settings = [NO_ACL, &server_block(1, ""), &client_block(""), &plugin].concat();
        let agent = cluster.prepare("solo", fresh_ip(), &settings);
        agent.env.push(("PATH".into(), path));
        agent.start();
        let node_id = cluster.node_id("solo");
        let image_prefix = format!("drover-test-{node_id}");
        let node = Self { cluster, image: format!("{image_prefix}:1"), node_id, image_prefix };
        node.import(&node.image, "ENV PATH=/bin");
        node
    }

    /// Restarts the agent with one more setting in the `config` of its `plugin "docker"`.
    pub(crate) fn restart_with(&mut self, setting: &str) {
        let file = "solo/agent.hcl";
        self.cluster.write(file, &self.cluster.read(file).replace(" config {\n", &format!(" config {{\n{setting}\n")));
        self.cluster.agent("solo").restart();
        self.cluster.node_id("solo");
    }

    /// Makes an image of busybox, with one line of a Dockerfile.
    pub(crate) fn import(&self, name: &str, change: &str) {
        let script = "mkdir -p root/bin && cp /bin/busybox root/bin && \
                      for tool in sh cat sleep env id httpd wget seq head tr tty touch hostname grep tail ln; \
                      do ln -sf busybox root/bin/$tool; done && tar -cf root.tar -C root .";
        Output::of(Command::new("sh").args(["-c", script]).current_dir(self.cluster.path(""))).ok();
        docker(&["import", "--change", change, &self.path("root.tar"), name]).ok();
    }

    /// A task `t` that runs `script` in the test's image, with `config` in its config and `inner` in its block.
    pub(crate) fn task(&self, script: &str, config: &str, inner: &str) -> String {
        docker_task("t", &self.image, script, config, inner)
    }

    /// The ids of the node's containers, running or not.
    pub(crate) fn containers(&self) -> Vec<String> {
        let filter = format!("label=drover.node={}", self.node_id);
        docker(&["ps", "--all", "--quiet", "--filter", &filter]).ok().lines().map(Into::into).collect()
    }

    pub(crate) fn logs(&self, alloc: &str) -> String {
        self.cluster.cli(&["alloc", "logs", "-task", "t", alloc]).stdout
    }

    pub(crate) fn path(&self, name: &str) -> String {
        self.cluster.path(name).to_str().unwrap().to_owned()
    }

    pub(crate) fn dir(&self, alloc: &str) -> PathBuf {
        self.cluster.path("solo/data/alloc").join(alloc)
    }

    /// Lets a container that runs [`AWAIT_GO`] go on.
    pub(crate) fn go(&self, alloc: &str) {
        fs::write(self.dir(alloc).join("alloc/go"), "").unwrap();
    }

    /// Starts a registry that asks for a password, and that alone holds the image whose name is returned.
    pub(crate) fn publish(&self) -> (Registry, String) {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let settings = format!(
            "version: 0.1\nstorage: {{filesystem: {{rootdirectory: @DIR@/blobs}}}}\nhttp: {{addr: '{address}'}}\n\
             auth: {{htpasswd: {{realm: test, path: @DIR@/htpasswd}}}}\n"
        );
        self.cluster.write("registry.yml", &settings);
        self.cluster.write("htpasswd", HTPASSWD);
        let log = File::create(self.cluster.path("registry.log")).unwrap();
        let mut command = Command::new("docker-registry");
        command.arg("serve").arg(self.cluster.path("registry.yml")).stdout(log).stderr(Stdio::null());
        let registry = Registry(command.spawn().unwrap());
        until("the registry listens", || TcpStream::connect(&address).is_ok());

        let name = format!("{address}/{}:1", self.image_prefix);
        self.import(&name, "ENV PATH=/bin:/published");
        self.cluster
            .write("config.json", &format!(r#"{{"auths": {{"{address}": {{"auth": "YWxpOm9wZW4gc2VzYW1l"}}}}}}"#));
        docker(&["--config", &self.path(""), "push", &name]).ok();
        docker(&["rmi", &name]).ok();
        (registry, name)
    }
}

pub(crate) fn docker_task(name: &str, image: &str, script: &str, config: &str, inner: &str) -> String {
    let config = format!("image = {image:?}\n command = \"/bin/sh\"\n args = [\"-c\", {script:?}]\n{config}");
    format!("task {name:?} {{\n driver = \"docker\"\n config {{\n{config}\n}}\n{inner}\n}}\n")
}

impl Drop for DockerNode {
    fn drop(&mut self) {
        self.cluster.agent("solo").kill();
        for container in self.containers() {
            docker(&["rm", "--force", "--volumes", &container]);
        }
        docker(&["network", "prune", "--force", "--filter", &format!("label=drover.node={}", self.node_id)]);
        let names = docker(&["images", "--format", "{{.Repository}}:{{.Tag}}"]).stdout;
        for name in names.lines().filter(|name| name.contains(&self.node_id) || name.contains(&self.image_prefix)) {
            docker(&["rmi", name]);
        }
    }
}

pub(crate) struct Registry(Child);

impl Drop for Registry {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

/// A proxy for Docker's socket. Dropping it makes Docker seem to have gone, with its containers left running.
pub(crate) struct DockerProxy {
    listener: UnixListener,
    path: PathBuf,
    /// The open connections; `None` once the proxy has closed.
    streams: Arc<Mutex<Option<Vec<UnixStream>>>>,
}

impl DockerProxy {
    pub(crate) fn at(path: PathBuf) -> Self {
        let listener = UnixListener::bind(&path).unwrap();
        let streams = Arc::new(Mutex::new(Some(Vec::new())));
        let incoming = listener.try_clone().unwrap();
        let open = streams.clone();
        std::thread::spawn(move || {
            while let Ok((client, _)) = incoming.accept() {
                let daemon = UnixStream::connect(SOCKET).unwrap();
                let Some(open) = &mut *open.lock().unwrap() else { return };
                for (from, to) in [(&client, &daemon), (&daemon, &client)] {
                    let mut from = from.try_clone().unwrap();
                    let mut to = to.try_clone().unwrap();
                    std::thread::spawn(move || (std::io::copy(&mut from, &mut to), to.shutdown(Shutdown::Write)));
                }
                open.extend([client, daemon]);
            }
        });
        Self { listener, path, streams }
    }

    /// New requests wait until the returned guard is dropped.
    pub(crate) fn delay(&self) -> impl Drop {
        self.streams.lock().unwrap()
    }
}

impl Drop for DockerProxy {
    fn drop(&mut self) {
        fs::remove_file(&self.path).unwrap();
        rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both).ok();
        for stream in self.streams.lock().unwrap().take().into_iter().flatten() {
            stream.shutdown(Shutdown::Both).ok();
        }
    }
}
