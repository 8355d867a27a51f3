//! What each screen shows, as JSON. `page/types.js` describes the same shapes.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::service::{
    Call, Description, Glance, MountSource, Result, Sampler, Search, SnapshotInfo,
};

const PAGE_SIZE: usize = 100;

pub async fn sandboxes(call: &Call, search: &Search, sampler: &mut Sampler) -> Result<Value> {
    let found = call.overview(search, PAGE_SIZE, sampler).await?;
    let [running, paused, hibernated] = found.counts.map(|(_, count)| count);
    Ok(json!({
        "counts": {"running": running, "paused": paused, "hibernated": hibernated},
        "matches": found.matches,
        "page_size": PAGE_SIZE,
        "rows": found.sandboxes.iter().map(row).collect::<Vec<_>>(),
    }))
}

fn row(Glance { description, cores, latest_job }: &Glance) -> Value {
    let Description { record, state, usage, .. } = description;
    let usage = usage.unwrap_or_default();
    json!({
        "id": record.id,
        "name": record.name,
        "state": state,
        "image": record.config.image,
        "labels": record.metadata,
        "cpu_percent": (cores * 100.0).round(),
        "cpus": record.config.cpus,
        "memory_used_mb": usage.memory_bytes >> 20,
        "memory_mb": record.config.memory_mb,
        "disk_used_mb": usage.disk_bytes >> 20,
        "disk_mb": record.config.disk_mb,
        "created_at": record.created_at.as_second(),
        "last_used": record.last_used.as_second(),
        "latest_job": latest_job,
    })
}

pub fn sandbox(call: &Call, glance: Glance) -> Value {
    let mut view = row(&glance);
    let Description { record, expires_at, .. } = glance.description;
    let config = record.config;
    let mounts = config.mounts.iter().map(|mount| {
        let source = match &mount.source {
            MountSource::Host(path) => path.display().to_string(),
            MountSource::Volume(name) => format!("volume {name}"),
            MountSource::Detached => "detached".into(),
        };
        json!({"path": mount.path, "source": source, "read_only": mount.read_only})
    });
    let source = record.from_snapshot.map(|id| json!({"name": call.snapshot_name(&id), "id": id}));
    view["details"] = json!({
        "expires_at": expires_at.map(|time| time.as_second()),
        "source": source,
        "host": record.holding.map(|it| it.host),
        "network": config.network,
        "allow_hosts": config.allow_hosts,
        "deny_hosts": config.deny_hosts,
        "ports": record.ports,
        "mounts": mounts.collect::<Vec<_>>(),
        "secrets": config.secrets,
    });
    view
}

/// All snapshots, and the live sandboxes that they were taken of or that are copies.
pub async fn snapshots(call: &Call) -> Result<Value> {
    let mut all = call.all_snapshots().await?;
    all.sort_by_key(|snapshot| snapshot.record.created_at);
    let taken_of: HashSet<_> = all.iter().map(|snapshot| &snapshot.record.sandbox).collect();
    let sandboxes = call.select(|record| {
        (record.from_snapshot.is_some() || taken_of.contains(&record.id)).then(|| {
            let (id, name, source) = (&record.id, &record.name, &record.from_snapshot);
            let created_at = record.created_at.as_second();
            json!({"id": id, "name": name, "source": source, "created_at": created_at})
        })
    });
    let sandboxes = sandboxes.await?;
    let describe = |SnapshotInfo { record, expires_at }: &SnapshotInfo| {
        json!({
            "id": record.id,
            "name": record.name,
            "sandbox": record.sandbox,
            "source": record.from_snapshot,
            "image": record.config.image,
            "size": record.checkpoint.stored_bytes(&record.config),
            "created_at": record.created_at.as_second(),
            "expires_at": expires_at.map(|time| time.as_second()),
        })
    };
    Ok(json!({"snapshots": all.iter().map(describe).collect::<Vec<_>>(), "sandboxes": sandboxes}))
}

pub async fn images(call: &Call) -> Result<Value> {
    let (images, builds) = (call.list_images()?, call.build_logs().await?);
    Ok(json!({"images": images, "default": call.default_image(), "builds": builds}))
}

pub async fn host(call: &Call) -> Result<Value> {
    let (host, calls) = call.host_usage().await?;
    let hosts = if call.is_clustered() { call.list_hosts().await? } else { Vec::new() };
    Ok(json!({"host": host, "hosts": hosts, "calls": calls, "tokens": call.list_tokens().await?}))
}
