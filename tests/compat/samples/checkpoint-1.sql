PRAGMA application_id = 1129465175;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE entries (run INTEGER, number INTEGER, hash TEXT, body TEXT, UNIQUE (run, number));
INSERT INTO "entries" VALUES(1,1,'944393b5fe728d5159678cc86427bdf73a256d209699425257f50ae813e7c8e8','{"v":1,"type":"run","kind":"flow","name":"Bills","owner":null,"batch":null,"inputs":{"balance":100},"nonce":"e82f7df97acd7c4b64498d5d","ties_turns":true,"time":1798704494.042}');
INSERT INTO "entries" VALUES(1,2,'1a844ae19c7f21b8daa688b13b9e7dced281e9c513280bca4a39d84c86464ab2','{"v":1,"type":"finished","step":"/state:0#1","kind":"state","name":"0","value":{"balance":100},"duration":0.0,"active":0.001,"time":1798704494.077}');
INSERT INTO "entries" VALUES(1,3,'72272f4f67a69fe56b44cf6d4a5ee81e02e94eb7acedec5467eca0b85002f9a8','{"v":1,"type":"finished","step":"/step:the start#1","kind":"step","name":"the start","value":{"edits":[["set",["state"],"(the project''s)",{"state":{"$":"record","class":"tests.compat.test_flow_resume:Account","value":{"id":"8075b80e-227e-436e-bd49-fee66066cd21","balance":100,"paid":[],"__fields_set__":[]}},"outputs":[],"feedback":[]}]],"result":null,"labels":[]},"duration":0.001471,"attrs":{"wave":1},"active":0.004,"time":1798704494.081}');
INSERT INTO "entries" VALUES(1,4,'135d6fac4bc96184fd66b2502f795f2fe3693addee69794684c14e39ea12492b','{"v":1,"type":"finished","step":"/step:rent#1","kind":"step","name":"rent","value":{"edits":[["append",["state","(the project''s)","outputs"],null,[null]],["append",["state","(the project''s)","state","paid"],null,["rent"]],["set",["state","(the project''s)","state"],"balance",70]],"result":null,"labels":[]},"duration":0.001055,"attrs":{"wave":2},"active":0.013,"time":1798704494.089}');
INSERT INTO "entries" VALUES(1,5,'dfec1ccf1cbfdaad1cc259a3113933a8b1406143947931b2e3c8558a05317427','{"v":1,"type":"finished","step":"/step:food#1","kind":"step","name":"food","value":{"edits":[["append",["state","(the project''s)","outputs"],null,[null]],["append",["state","(the project''s)","state","paid"],null,["food"]],["set",["state","(the project''s)","state"],"balance",50]],"result":null,"labels":[]},"duration":0.001332,"attrs":{"wave":2},"active":0.017,"time":1798704494.093}');
INSERT INTO "entries" VALUES(1,6,'7a2a4d673b7508396b381bc149927d2295561ea4f04a501391a407952345cbda','{"v":1,"type":"failed","step":"/step:check#1","kind":"step","name":"check","error":"OSError: fee","duration":0.009225,"active":0.029,"time":1798704494.105}');
INSERT INTO "entries" VALUES(1,7,'a15c8f4e6230cb93369e5c99008f98da83ed52fb8fc051b7cfddedf9819973ba','{"v":1,"type":"status","status":"failed","error":"OSError: fee","active":0.029,"time":1798704494.105}');
CREATE TABLE requests (
    run INTEGER, id TEXT, asked INTEGER, decided INTEGER, PRIMARY KEY (run, id)) WITHOUT ROWID;
CREATE TABLE runs (
    position INTEGER PRIMARY KEY AUTOINCREMENT, run_id TEXT NOT NULL UNIQUE, kind TEXT NOT NULL,
    name TEXT NOT NULL, owner TEXT, batch TEXT, created_at REAL, updated_at REAL,
    status TEXT, epoch INTEGER, length INTEGER, hash TEXT, outcome INTEGER, spent TEXT);
INSERT INTO "runs" VALUES(1,'42e71178320c03ea2e16b9c9','flow','Bills',NULL,NULL,1.79870449407171344754e+09,1.79870449410577273362e+09,'failed',0,7,'a15c8f4e6230cb93369e5c99008f98da83ed52fb8fc051b7cfddedf9819973ba',7,'{}');
CREATE INDEX by_status ON runs (status);
CREATE INDEX by_name ON runs (name);
CREATE INDEX by_name_and_status ON runs (name, status);
CREATE INDEX by_owner ON runs (owner) WHERE owner IS NOT NULL;
CREATE INDEX by_owner_and_status ON runs (owner, status) WHERE owner IS NOT NULL;
CREATE INDEX by_batch ON runs (batch) WHERE batch IS NOT NULL;
CREATE INDEX by_batch_and_status ON runs (batch, status) WHERE batch IS NOT NULL;
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('runs',1);
COMMIT;
