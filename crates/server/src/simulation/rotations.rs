//! Rotations of the root keys and of the authority's key, with restores and absent nodes.

use bytes::Bytes;
use drover_model::KeyId;
use drover_model::job::Texts;
use drover_model::variable::VariableKey;
use drover_state::{Command, VariableCommand};

use super::world::World;

impl World {
    fn restore(&mut self, backup: &Bytes) {
        self.ask_leader(|server| {
            let backup = backup.clone();
            async move { server.restore_snapshot(server.open_snapshot(backup)?.1).await }
        });
        self.settle();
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
