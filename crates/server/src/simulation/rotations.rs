//! Rotations of the root keys and of the authority's key, with restores and absent nodes.

use std::sync::Arc;

use bytes::Bytes;
use drover_model::KeyId;
use drover_model::job::Texts;
use drover_model::node::{Node, NodeStatus};
use drover_model::variable::VariableKey;
use drover_protocol::authority::EARLIER_KEYS_MAX;
use drover_state::{Command, VariableCommand};

use super::steps::SECOND;
use super::world::World;

impl World {
    fn restore(&mut self, backup: &Bytes) {
        self.ask_leader(|server| {
            let backup = backup.clone();
            async move { server.restore_snapshot(server.open_snapshot(backup)?.1).await }
        });
        self.settle();
    }

    fn ready_nodes(&self) -> usize {
        self.state().nodes(..).filter(|node| node.status == NodeStatus::Ready).count()
    }

    /// Rotates the authority's key until the one node that is off can follow no more, and returns that node.
    fn rotate_to_the_limit(&mut self) -> Arc<Node> {
        self.until("the absent node is down", |world| world.ready_nodes() == 1);
        let absent = self.state().nodes(..).find(|node| node.status == NodeStatus::Down).unwrap().clone();
        for _ in 0..EARLIER_KEYS_MAX {
            self.ask(0, |server| async move { server.rotate_authority().await }).unwrap();
            self.until("the other node has followed", |world| {
                let state = world.state();
                state.enrolments().all(|(id, _)| id == absent.id() || state.rotations_missed(id) == 0)
            });
            self.run_for(SECOND);
        }
        let refusal = self.ask(0, |server| async move { server.rotate_authority().await.map(drop) }).unwrap_err();
        let named = format!("would lock out node {:?} ({}), for", absent.info.name, absent.id().short());
        assert!(refusal.to_string().contains(&named), "{refusal}");
        absent
    }

    fn root_keys(&self) -> Vec<KeyId> {
        self.state().root_keys().iter().map(|key| key.id).collect()
    }
}

#[test]
fn a_restore_brings_back_no_removed_root_key_and_makes_no_old_one_active() {
    let (mut world, _) = World::serving(41, 3);
    let key = || VariableKey::new("default", "db");
    let secret = || Texts::from_iter([("password".into(), "hunter2".into())]);
    let items = world.ask_leader(|server| async move { server.encrypt(&key(), &secret()).await });
    let old = items.key;
    world.write(&Command::Variables(VariableCommand::Put { key: key(), items, expected: None, holder: None }));
    let assert_readable = |world: &World| {
        for (_, server) in world.servers() {
            let state = server.fsm.state();
            assert_eq!(server.decrypt(&state, &key(), &state.variable(&key()).unwrap().items).unwrap(), secret());
        }
    };
    let before = world.backup();

    let new = world.ask_leader(|server| async move { server.rotate_root_key(false).await }).id;
    world.restore(&before);
    assert_eq!(world.root_keys(), [old, new]);
    assert_readable(&world);

    let newest = world.ask_leader(|server| async move { server.rotate_root_key(true).await }).id;
    world.write(&Command::Variables(VariableCommand::RemoveKey { id: old, force: true }));
    world.restore(&before);
    assert_eq!(world.root_keys(), [new, newest]);
    assert_readable(&world);

    // New servers get the keys of the first backup, and must then give them up for those of a later one.
    let after = world.backup();
    world.wipe_servers();
    world.restore(&before);
    assert_eq!(world.root_keys(), [old]);
    world.restore(&after);
    assert_eq!(world.root_keys(), [new, newest]);
    assert_readable(&world);
}

#[test]
fn a_rotation_that_would_lock_out_a_node_waits_until_it_has_returned_or_is_purged() {
    let (mut world, _) = World::serving(42, 1);
    let backup = world.backup();
    world.kill(2);
    world.rotate_to_the_limit();
    world.boot(2);
    world.until("the node is back", |world| world.ready_nodes() == 2);

    // The backup knows of no rotation, and must not make the nodes seem to have missed any.
    world.restore(&backup);
    world.kill(2);
    let absent = world.rotate_to_the_limit();
    world.write(&Command::PurgeNode(absent.id()));
    world.ask(0, |server| async move { server.rotate_authority().await }).unwrap();
}
