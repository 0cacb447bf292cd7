//! Clusters of real processes with a real etcd. `scripts/test host` provides that, and runs them.

mod growth;
mod joining;
mod outages;
mod routing;
mod upgrade;
