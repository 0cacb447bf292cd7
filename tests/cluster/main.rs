//! Clusters of real processes with a real etcd. `scripts/test host` provides that, and runs them.

mod chaos;
mod growth;
mod joining;
mod load;
mod outages;
mod replication;
mod rotation;
mod routing;
mod upgrade;
