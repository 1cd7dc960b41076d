BEGIN TRANSACTION;
CREATE TABLE batches (name TEXT PRIMARY KEY) WITHOUT ROWID;
INSERT INTO "batches" VALUES('01798210258578461592-c741d35a89d2.jsonl');
CREATE TABLE casualties (run TEXT PRIMARY KEY, ended REAL NOT NULL, body TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE decisions (id TEXT PRIMARY KEY, uid INTEGER NOT NULL, serial INTEGER NOT NULL, body TEXT NOT NULL);
INSERT INTO "decisions" VALUES('1cf21e73e3f86f68',1000,0,'{"id":"1cf21e73e3f86f68","time":0.5,"uid":1000,"scheduler":"lsf","signature":"abababababababab","label":"solve","mode":"enforce","policy":"6ac8341c6049","requested":{"reservation_mib":4000,"limit_mib":4000},"outcome":{"granted":{"reservation_mib":4000,"limit_mib":4000},"notes":["no learned value: no run of this kind has finished yet"],"ceiling_mib":4000}}');
CREATE TABLE faults (host TEXT, kind TEXT, count INTEGER NOT NULL, last REAL NOT NULL, PRIMARY KEY (host, kind));
INSERT INTO "faults" VALUES('node1','service-down',2,5.0);
CREATE TABLE nodes (host TEXT PRIMARY KEY, server_type TEXT NOT NULL, time REAL NOT NULL, lack TEXT, heard REAL NOT NULL DEFAULT 0, swap_tier TEXT, no_lending TEXT, no_credit TEXT);
INSERT INTO "nodes" VALUES('node1','default',4.0,NULL,1.79858613899229860307e+09,NULL,NULL,NULL);
CREATE TABLE parts (run TEXT, part TEXT, body TEXT NOT NULL, PRIMARY KEY (run, part));
CREATE TABLE running (
    id TEXT PRIMARY KEY, uid INTEGER NOT NULL, signature TEXT NOT NULL, server_type TEXT NOT NULL,
    ended REAL NOT NULL, sample TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE runs (
    id TEXT PRIMARY KEY, uid INTEGER NOT NULL, serial INTEGER NOT NULL, signature TEXT, server_type TEXT NOT NULL,
    decision TEXT, ended REAL NOT NULL, anchors INTEGER NOT NULL, evidence INTEGER NOT NULL, body TEXT NOT NULL, sample TEXT, family TEXT, pool TEXT);
INSERT INTO "runs" VALUES('cc7130b0f3ec',1000,0,'abababababababab','default','1cf21e73e3f86f68',1.5,1,0,'{"id":"cc7130b0f3ec","part":"cc7130b0f3ec","uid":1000,"scheduler":"lsf","job_id":"1","hosts":["node1"],"server_type":"default","started":1,"ended":1.5,"usage":{"exit_code":0,"elapsed_s":0.5,"demand_mib":100},"ending":"completed","decision_id":"1cf21e73e3f86f68","signature":"abababababababab","requested":{"reservation_mib":4000},"granted":{"reservation_mib":4000},"actions":[{"at_s":0.1,"kind":"resident-cap","detail":"held"}],"timeline":[[0.0,100]]}','[0,100,1,1.5,0.5,4000,1,false,null,null,false,false,false,"none",null,null,[],null,100]',NULL,NULL);
INSERT INTO "runs" VALUES('e1508abe86ab',1000,1,'abababababababab','default','1cf21e73e3f86f68',2.5,1,0,'{"id":"e1508abe86ab","part":"e1508abe86ab","uid":1000,"scheduler":"lsf","job_id":"2","hosts":["node1"],"server_type":"default","started":2,"ended":2.5,"usage":{"exit_code":0,"elapsed_s":0.5,"demand_mib":100},"ending":"completed","decision_id":"1cf21e73e3f86f68","signature":"abababababababab","requested":{"reservation_mib":4000},"granted":{"reservation_mib":4000},"actions":[{"at_s":0.1,"kind":"resident-cap","detail":"held"}],"timeline":[[0.0,100]]}','[0,100,2,2.5,0.5,4000,1,false,null,null,false,false,false,"none",null,null,[],null,100]',NULL,NULL);
INSERT INTO "runs" VALUES('459887dd0bc8',1000,2,'abababababababab','default','1cf21e73e3f86f68',3.5,1,0,'{"id":"459887dd0bc8","part":"459887dd0bc8","uid":1000,"scheduler":"lsf","job_id":"3","hosts":["node1"],"server_type":"default","started":3,"ended":3.5,"usage":{"exit_code":0,"elapsed_s":0.5,"demand_mib":100},"ending":"completed","decision_id":"1cf21e73e3f86f68","signature":"abababababababab","requested":{"reservation_mib":4000},"granted":{"reservation_mib":4000},"actions":[{"at_s":0.1,"kind":"resident-cap","detail":"held"}],"timeline":[[0.0,100]]}','[0,100,3,3.5,0.5,4000,1,false,null,null,false,false,false,"none",null,null,[],null,100]',NULL,NULL);
CREATE TABLE seen_parts (run TEXT, part TEXT, PRIMARY KEY (run, part)) WITHOUT ROWID;
CREATE TABLE signatures (
    uid INTEGER, signature TEXT, label TEXT NOT NULL DEFAULT '', pinned_mib INTEGER,
    pinned_at REAL NOT NULL DEFAULT 0, forgotten_at REAL NOT NULL DEFAULT 0, knowledge TEXT,
    PRIMARY KEY (uid, signature)) WITHOUT ROWID;
INSERT INTO "signatures" VALUES(1000,'abababababababab','solve',NULL,0.0,0.0,'{"signature":"abababababababab","label":"solve","estimates":[{"server_type":"default","runs":3,"demand_mib":100,"predict_mib":146,"usual_mib":4000,"cpus":1,"elapsed_s":1,"evidence":{"tuned":{"time":4,"uid":1000,"signature":"abababababababab","server_type":"default","reservation_mib":60,"parallelism":8,"demand_mib":100.0}},"latest":3,"verdict":"high-waste"}]}');
INSERT INTO "signatures" VALUES(1000,'cdcdcdcdcdcdcdcd','',512,5.0,0.0,'{"signature":"cdcdcdcdcdcdcdcd","pinned_mib":512}');
INSERT INTO "signatures" VALUES(1000,'efefefefefefefef','',NULL,5.0,5.0,NULL);
CREATE TABLE stale_pages (kind TEXT, uid INTEGER, page INTEGER, PRIMARY KEY (kind, uid, page)) WITHOUT ROWID;
CREATE TABLE stale_signatures (uid INTEGER, signature TEXT, PRIMARY KEY (uid, signature)) WITHOUT ROWID;
CREATE TABLE tallies (
    group_id INTEGER, ended REAL, serial INTEGER, period INTEGER,
    jobs, wall_hours, cpu_hours, gib_hours, asked_cpu_hours, asked_gib_hours, memory_jobs, asked_gibh, granted_gibh,
    demand_gibh, hot_gibh, sampled_gibh, saved_gibh, above_gibh, shadow_gibh, held_s, shared_s, credited_s, elapsed_s,
    stalled_s, measured_cpu_hours, used_cpu_hours, gpu_hours, measured_gpu_hours, used_gpu_hours,
    measured_licence_hours, idle_licence_hours, waits, wait_s,
    host, whole_nodes, hours, cpus, reserved_mib, kept_cpus, kept_mib, gpus, asked_cpus, asked_mib, asked_gpus,
    asked_hours, used_cpus, used_mib, used_gpus, shadow_hours, shadow_cpus, shadow_mib,
    job_id, started, last_mib, need_mib, ran_s, asked_mib_s, gpu_util_pct, gpu_mem_mib, overrun, listing,
    PRIMARY KEY (group_id, ended, serial, period)) WITHOUT ROWID;
INSERT INTO "tallies" VALUES(1,1.5,0,0,1,1.38888888888888888768e-04,1.38888888888888888768e-04,5.42534722222222246315e-04,1.38888888888888888768e-04,5.42534722222222246315e-04,1,5.42534722222222246315e-04,5.42534722222222246315e-04,1.35633680555555548026e-05,0,0,0.0,0.0,0,0.0,0.0,0.0,0,0,0,0.0,0.0,0,0.0,0,0,1,0.5,'node1',NULL,1.38888888888888888768e-04,1,4000,1,4000,0,1,4000,0,1.38888888888888888768e-04,1,100,0,NULL,NULL,NULL,'1',1,4000,100.0,0.5,2000.0,NULL,NULL,NULL,NULL);
INSERT INTO "tallies" VALUES(1,2.5,1,0,1,1.38888888888888888768e-04,1.38888888888888888768e-04,5.42534722222222246315e-04,1.38888888888888888768e-04,5.42534722222222246315e-04,1,5.42534722222222246315e-04,5.42534722222222246315e-04,1.35633680555555548026e-05,0,0,0.0,0.0,0,0.0,0.0,0.0,0,0,0,0.0,0.0,0,0.0,0,0,1,1.5,'node1',NULL,1.38888888888888888768e-04,1,4000,1,4000,0,1,4000,0,1.38888888888888888768e-04,1,100,0,NULL,NULL,NULL,'2',2,4000,100.0,0.5,2000.0,NULL,NULL,NULL,NULL);
INSERT INTO "tallies" VALUES(1,3.5,2,0,1,1.38888888888888888768e-04,1.38888888888888888768e-04,5.42534722222222246315e-04,1.38888888888888888768e-04,5.42534722222222246315e-04,1,5.42534722222222246315e-04,5.42534722222222246315e-04,1.35633680555555548026e-05,0,0,0.0,0.0,0,0.0,0.0,0.0,0,0,0,0.0,0.0,0,0.0,0,0,1,2.5,'node1',NULL,1.38888888888888888768e-04,1,4000,1,4000,0,1,4000,0,1.38888888888888888768e-04,1,100,0,NULL,NULL,NULL,'3',3,4000,100.0,0.5,2000.0,NULL,NULL,NULL,NULL);
CREATE TABLE tally_groups (
    id INTEGER PRIMARY KEY, uid INTEGER, signature TEXT, label TEXT, project TEXT, queue TEXT, scheduler TEXT,
    server_type TEXT, reason TEXT, reason_text TEXT, licences TEXT, traits TEXT,
    UNIQUE (uid, signature, label, project, queue, scheduler, server_type, reason, reason_text, licences, traits));
INSERT INTO "tally_groups" VALUES(1,1000,'abababababababab','solve','','','lsf','default','too_few_runs','its kind had too few runs','',' advisable good ');
CREATE TABLE tunings (
    uid INTEGER, signature TEXT, server_type TEXT, time REAL NOT NULL, body TEXT NOT NULL,
    PRIMARY KEY (uid, signature, server_type)) WITHOUT ROWID;
INSERT INTO "tunings" VALUES(1000,'abababababababab','default',4.0,'{"time":4,"uid":1000,"signature":"abababababababab","server_type":"default","reservation_mib":60,"parallelism":8,"demand_mib":100.0}');
CREATE TABLE untallied (uid INTEGER, serial INTEGER, PRIMARY KEY (uid, serial)) WITHOUT ROWID;
CREATE TABLE unused (flag INTEGER);
CREATE INDEX running_of_signature ON running (uid, signature, server_type, ended);
CREATE UNIQUE INDEX runs_of_user ON runs (uid, serial);
CREATE INDEX runs_of_signature ON runs (uid, signature, server_type, ended);
CREATE INDEX evidence_of_signature ON runs (uid, signature, server_type, ended) WHERE evidence;
CREATE INDEX runs_of_decision ON runs (decision);
CREATE UNIQUE INDEX decisions_of_user ON decisions (uid, serial);
CREATE INDEX measured_runs ON runs (uid, ended) WHERE serial >= 0;
CREATE INDEX runs_of_family ON runs (family, server_type, ended) WHERE family IS NOT NULL;
CREATE INDEX runs_of_pool ON runs (pool, server_type, uid, ended) WHERE pool IS NOT NULL;
COMMIT;
PRAGMA user_version = 6;
