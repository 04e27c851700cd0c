//! Instances of one template, each of which names its machine.

use std::sync::Arc;

use drover_model::job::UnitState;
use drover_model::{EvalId, JobKey};
use drover_state::Command;
use drover_unit::UnitFile;

use super::world::World;

const STARTS: usize = 200;
const SPELLINGS: [&str; 4] = [r#""kind=search" "name=%i""#, r#""name=%i""#, "name=%i", "name=%i kind=search"];

#[test]
fn an_instance_lands_only_on_the_machine_that_it_names() {
    let mut world = World::cluster(1, 3, 3);
    let machines: Vec<_> = world.state().nodes(..).map(|node| (node.id(), node.info.name.clone())).collect();
    for round in 0..STARTS / 2 {
        let conditions = SPELLINGS[round % SPELLINGS.len()];
        let text = format!("[Service]\nExecStart=/bin/echo %i\n[X-Fleet]\nMachineMetadata={conditions}\n");
        let first = world.random.usize(..machines.len());
        let mut started = Vec::new();
        for (node, fsm) in [first, first + 1].map(|index| &machines[index % machines.len()]) {
            let name = format!("echo@{fsm}.service");
            let (mut job, _) = UnitFile::read(name.parse().unwrap(), &text).unwrap().job(UnitState::Launched, &name);
            // The checker reads each job's rules from its meta.
            job.meta = [("rack".into(), String::new()), ("distinct".into(), "true".into())].into();
            let eval = EvalId::from_bits(world.random.u128(..));
            world.write(&Command::RegisterJob { job: Arc::new(job), source: None, expected: None, eval });
            started.push((JobKey::new("default", &name), *node));
        }
        if let Some(leader) = world.leader().filter(|_| round % 25 == 0) {
            world.kill(leader);
            world.boot(leader);
        }
        for (job, node) in started {
            world.until("it runs", |world| {
                world.state().allocs_of_job(&job).any(|alloc| alloc.is_live() && alloc.has_started())
            });
            assert!(world.state().allocs_of_job(&job).all(|alloc| alloc.node == node), "{job} in round {round}");
            let eval = EvalId::from_bits(world.random.u128(..));
            world.write(&Command::StopJob { job, purge: false, skip_delays: false, eval });
        }
    }
}
