BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('v3.2.0.a');
CREATE TABLE studies (
	study_id INTEGER NOT NULL, 
	study_name VARCHAR(512) NOT NULL, 
	PRIMARY KEY (study_id)
);
INSERT INTO "studies" VALUES(1,'ppo-lightning-3ff541ce3718');
CREATE TABLE study_directions (
	study_direction_id INTEGER NOT NULL, 
	direction VARCHAR(8) NOT NULL, 
	study_id INTEGER NOT NULL, 
	objective INTEGER NOT NULL, 
	PRIMARY KEY (study_direction_id), 
	UNIQUE (study_id, objective), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "study_directions" VALUES(1,'MAXIMIZE',1,0);
CREATE TABLE study_system_attributes (
	study_system_attribute_id INTEGER NOT NULL, 
	study_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (study_system_attribute_id), 
	UNIQUE (study_id, "key"), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
CREATE TABLE study_user_attributes (
	study_user_attribute_id INTEGER NOT NULL, 
	study_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (study_user_attribute_id), 
	UNIQUE (study_id, "key"), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "study_user_attributes" VALUES(1,1,'fingerprint','"3ff541ce3718084cfd20468745c8654fc0d175dc2b039a9fd3ba7670dde6177a"');
INSERT INTO "study_user_attributes" VALUES(2,1,'measure','"mean_return"');
INSERT INTO "study_user_attributes" VALUES(3,1,'c108571c2358621f0bcd0418a08226456236fee459f437a28055cd8b212052ab','"{\"mean_return\": 31.0, \"against_random\": null, \"are_rivals\": false, \"excess\": 0}"');
INSERT INTO "study_user_attributes" VALUES(4,1,'97450ac9adcfa04814eda2a9dc0a493d5178902012baf6d7325c00fa03f08268','"{\"mean_return\": 33.5, \"against_random\": null, \"are_rivals\": false, \"excess\": 0}"');
INSERT INTO "study_user_attributes" VALUES(5,1,'a856621551b5f38238be48a30f642fa8ddbed20268c56a01fe40fab65b99ebf9','"{\"mean_return\": 20.5, \"against_random\": null, \"are_rivals\": false, \"excess\": 0}"');
INSERT INTO "study_user_attributes" VALUES(6,1,'a172e6ec38dae2af0ad28168db2bb2c2e39974010eeab83d4e93f15748451905','"{\"mean_return\": 20.0, \"against_random\": null, \"are_rivals\": false, \"excess\": 0}"');
INSERT INTO "study_user_attributes" VALUES(7,1,'dbf255cdda0511ea05c9295209bc63cc2cabf50bfe71762f67c87395b5456ab2','"{\"mean_return\": 8.0, \"against_random\": null, \"are_rivals\": false, \"excess\": 0}"');
INSERT INTO "study_user_attributes" VALUES(8,1,'70d78b60cbc088d233ac5e0f3324b1fc83fba52af4ce09c495acc2d2b2f76177','"{\"mean_return\": 8.0, \"against_random\": null, \"are_rivals\": false, \"excess\": 0}"');
CREATE TABLE trial_heartbeats (
	trial_heartbeat_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	heartbeat DATETIME NOT NULL, 
	PRIMARY KEY (trial_heartbeat_id), 
	UNIQUE (trial_id), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_intermediate_values (
	trial_intermediate_value_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	step INTEGER NOT NULL, 
	intermediate_value FLOAT, 
	intermediate_value_type VARCHAR(7) NOT NULL, 
	PRIMARY KEY (trial_intermediate_value_id), 
	UNIQUE (trial_id, step), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_intermediate_values" VALUES(1,1,1,9.5,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(2,2,1,9.5,'FINITE');
CREATE TABLE trial_params (
	param_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	param_name VARCHAR(512), 
	param_value FLOAT, 
	distribution_json TEXT, 
	PRIMARY KEY (param_id), 
	UNIQUE (trial_id, param_name), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_params" VALUES(1,1,'learning_rate',0.001,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.0001, "high": 0.01, "log": false}}');
INSERT INTO "trial_params" VALUES(2,2,'gamma',1.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["0.9", "0.95"]}}');
INSERT INTO "trial_params" VALUES(3,2,'learning_rate',2.70699207244412239428e-03,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.0001, "high": 0.01, "log": false}}');
CREATE TABLE trial_system_attributes (
	trial_system_attribute_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (trial_system_attribute_id), 
	UNIQUE (trial_id, "key"), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_system_attributes" VALUES(1,1,'fixed_params','{"learning_rate": 0.001}');
CREATE TABLE trial_user_attributes (
	trial_user_attribute_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (trial_user_attribute_id), 
	UNIQUE (trial_id, "key"), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_user_attributes" VALUES(1,1,'changes','{}');
INSERT INTO "trial_user_attributes" VALUES(2,1,'known','["learning_rate"]');
INSERT INTO "trial_user_attributes" VALUES(3,1,'alive','[1798940439.4067078, "host", 1]');
INSERT INTO "trial_user_attributes" VALUES(4,2,'alive','[1798940444.3269372, "host", 1]');
INSERT INTO "trial_user_attributes" VALUES(5,2,'changes','{"gamma": 0.95, "learning_rate": [0.0027069920724441224, 0.0]}');
CREATE TABLE trial_values (
	trial_value_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	objective INTEGER NOT NULL, 
	value FLOAT, 
	value_type VARCHAR(7) NOT NULL, 
	PRIMARY KEY (trial_value_id), 
	UNIQUE (trial_id, objective), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_values" VALUES(1,1,0,9.5,'FINITE');
INSERT INTO "trial_values" VALUES(2,2,0,9.5,'FINITE');
CREATE TABLE trials (
	trial_id INTEGER NOT NULL, 
	number INTEGER, 
	study_id INTEGER, 
	state VARCHAR(8) NOT NULL, 
	datetime_start DATETIME, 
	datetime_complete DATETIME, 
	PRIMARY KEY (trial_id), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "trials" VALUES(1,0,1,'COMPLETE','2027-01-03 01:40:39.385148','2027-01-03 01:40:44.271229');
INSERT INTO "trials" VALUES(2,1,1,'COMPLETE','2027-01-03 01:40:44.309514','2027-01-03 01:40:44.670025');
CREATE TABLE version_info (
	version_info_id INTEGER NOT NULL, 
	schema_version INTEGER, 
	library_version VARCHAR(256), 
	PRIMARY KEY (version_info_id), 
	CHECK (version_info_id=1)
);
INSERT INTO "version_info" VALUES(1,12,'5.1.0');
CREATE UNIQUE INDEX ix_studies_study_name ON studies (study_name);
CREATE INDEX ix_trials_study_id ON trials (study_id);
COMMIT;
