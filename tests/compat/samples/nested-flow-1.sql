BEGIN TRANSACTION;
CREATE TABLE entries (run INTEGER, number INTEGER, hash TEXT, body TEXT, UNIQUE (run, number));
INSERT INTO "entries" VALUES(1,1,'3f695aeb73ec5b68e127d6c3454332b896123add61a269274c80483c1774ab1a','{"v":1,"type":"run","kind":"flow","name":"Day","owner":null,"batch":null,"inputs":{},"nonce":"7f9b172c798d815d20700453","time":1798710591.141}');
INSERT INTO "entries" VALUES(1,2,'21399892dc2969c2f95c6938d0d304c23adf301f45c8becd74b5dc89727487d1','{"v":1,"type":"finished","step":"/state:0#1","kind":"state","name":"0","value":{},"duration":0.0,"active":0.0,"time":1798710591.149}');
INSERT INTO "entries" VALUES(1,3,'50baea5cc18add6b302e58ccd59068841c620913c21adc4f729a28807aa7ace4','{"v":1,"type":"joined","step":"/step:morning#1/flow:c4146786a8584383#1","identity":"eb4abcda3f3c7dc6","time":1798710591.174}');
INSERT INTO "entries" VALUES(1,4,'f7175adbacff5a10eb450c50400f9aef6b547db0726bf180ffbe549517a53a42','{"v":1,"type":"finished","step":"/step:morning#1/flow:c4146786a8584383#1/state:0#1","kind":"state","name":"0","value":{},"duration":0.0,"active":0.025,"time":1798710591.174}');
INSERT INTO "entries" VALUES(1,5,'ce48baa14be96069ce71e7f7ecfddf7a943bd86e04ecd18f01e88ec41cafad09','{"v":1,"type":"finished","step":"/step:morning#1/flow:c4146786a8584383#1/step:the start#1","kind":"step","name":"the start","value":{"result":null,"labels":[],"changes":[],"links":[]},"duration":0.000348,"attrs":{"wave":1},"active":0.036,"time":1798710591.186}');
INSERT INTO "entries" VALUES(1,6,'a9d67fd16395c77bddd274362def39aedec68e2da97ce06c4504082f8eec41ea','{"v":1,"type":"finished","step":"/step:morning#1/flow:c4146786a8584383#1/step:shop#1","kind":"step","name":"shop","value":{"result":null,"labels":[],"changes":[],"links":[]},"duration":0.000525,"attrs":{"wave":2},"active":0.046,"time":1798710591.195}');
INSERT INTO "entries" VALUES(1,7,'ca52adf175a6652b2280fc599bf15525b36701c32cd30d0187df7552d1c31400','{"v":1,"type":"finished","step":"/step:morning#1/flow:c4146786a8584383#1/step:post#1","kind":"step","name":"post","value":{"result":null,"labels":[],"changes":[],"links":[]},"duration":0.000633,"attrs":{"wave":2},"active":0.046,"time":1798710591.195}');
INSERT INTO "entries" VALUES(1,8,'970447a9200f4efc2f495dc0f9fbc80cdde08a63bd6e461f4c8f03486cd3326a','{"v":1,"type":"finished","step":"/step:morning#1/flow:c4146786a8584383#1/step:route#1","kind":"step","name":"route","value":{"result":"home","labels":["home"],"changes":[],"links":[]},"duration":0.002559,"attrs":{"wave":3,"labels":["home"]},"active":0.052,"time":1798710591.201}');
INSERT INTO "entries" VALUES(1,9,'ccb209bc8e367b6d0a0938a5bc454cc4c64b3b58a82b8296e0ca43a575721062','{"v":1,"type":"finished","step":"/step:morning#1/flow:c4146786a8584383#1/step:shop, routed#1","kind":"step","name":"shop, routed","value":{"result":null,"labels":[],"changes":[],"links":[]},"duration":0.002623,"attrs":{"wave":3},"active":0.052,"time":1798710591.201}');
INSERT INTO "entries" VALUES(1,10,'15e7133b4e58973cc5b8907a977578bff0c6e51a05150ed2f1a090322857ea77','{"v":1,"type":"finished","step":"/step:morning#1/flow:c4146786a8584383#1/step:unpack#1","kind":"step","name":"unpack","value":{"result":null,"labels":[],"changes":[],"links":[]},"duration":0.001602,"attrs":{"wave":4},"active":0.057,"time":1798710591.206}');
INSERT INTO "entries" VALUES(1,11,'7e17899c1df11b550528a927fe169ef23308a3616064f330615a69e6aae36783','{"v":1,"type":"given","step":"/step:morning#1/flow:c4146786a8584383#1/step:confirm#1/decision:question#1","digests":{"request":"5685d111d053a093"},"time":1798710591.207}');
INSERT INTO "entries" VALUES(1,12,'20063492c0811beab0b6a4f47c633fd723f13d19333f68bc4a2f37a8140b657f','{"v":1,"type":"pending","pending":{"id":"3856e8f4f8336d0d","kind":"question","text":"Anything else?","schema":{"type":"string"},"run_id":"1","step":"/step:morning#1/flow:c4146786a8584383#1/step:confirm#1/decision:question#1"},"active":0.058,"time":1798710591.207}');
INSERT INTO "entries" VALUES(1,13,'7f00d62faf12690ff6827bde3f13b216207e5b70fe251fea5f0b94d27f7d0ad8','{"v":1,"type":"status","status":"paused","active":0.067,"time":1798710591.216}');
INSERT INTO "entries" VALUES(1,14,'aa15291bab2e48c35edc8f79a1dd95f78825280dba3bdc82fcd3e9b18b4a743c','{"v":1,"type":"decision","id":"3856e8f4f8336d0d","decision":{"approve":true,"by":"","feedback":"","arguments":null,"result":"No."},"time":1798710591.225}');
CREATE TABLE requests (
    run INTEGER, id TEXT, asked INTEGER, decided INTEGER, PRIMARY KEY (run, id)) WITHOUT ROWID;
INSERT INTO "requests" VALUES(1,'3856e8f4f8336d0d',12,14);
CREATE TABLE runs (
    position INTEGER PRIMARY KEY AUTOINCREMENT, run_id TEXT NOT NULL UNIQUE, kind TEXT NOT NULL,
    name TEXT NOT NULL, owner TEXT, batch TEXT, created_at REAL, updated_at REAL,
    status TEXT, epoch INTEGER, length INTEGER, hash TEXT, outcome INTEGER, spent TEXT);
INSERT INTO "runs" VALUES(1,'1','flow','Day',NULL,NULL,1.79871059114240241052e+09,1.79871059122477459902e+09,'paused',0,14,'aa15291bab2e48c35edc8f79a1dd95f78825280dba3bdc82fcd3e9b18b4a743c',13,'{}');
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
PRAGMA user_version = 1;
PRAGMA application_id = 1129465175;
